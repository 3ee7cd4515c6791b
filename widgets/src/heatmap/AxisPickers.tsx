import { Checkbox } from "../components/Checkbox";
import { Stepper } from "../components/Stepper";
import { clamp, grouped } from "../format";
import { passFocusTo } from "../keys";
import type { Layout } from "../protocol";
import { lengthOf, MAPS_PER_PAGE, type Slicing, withAxis, withIndex } from "./slice";

interface Props extends Slicing {
  layout: Layout;
  /** A comparison has neither grids nor images. */
  isPlain?: boolean;
}

/** What one position along an axis is called. */
export function nounOf({ names, channel }: Layout, axis: number): string {
  return names[axis] || (axis === channel ? "channel" : "slice");
}

/** Which axes are drawn, and the index along each of the others. */
export function AxisPickers({ layout, isPlain, ...slicing }: Props) {
  const { shape, slice, onChange } = slicing;
  if (shape.length < 2) return null;
  const axes = shape.map((length, axis) => ({ length, axis, name: layout.names[axis] }));
  const drawn = [slice.rows.axis, slice.columns.axis];
  const others = axes.filter(({ length, axis }) => length > 1 && !drawn.includes(axis));
  const { colour } = layout;
  return (
    <div class="tm-controls">
      {(["rows", "columns"] as const).map((side) => (
        <label key={side}>
          {side}
          <select
            aria-label={side}
            value={slice[side].axis ?? 0}
            onChange={(event) =>
              onChange(withAxis(slice, shape, side, Number(event.currentTarget.value)))
            }
          >
            {axes.map(({ length, axis, name }) => (
              <option key={axis} value={axis}>
                {name ? `${axis}: ${name}` : `axis ${axis}`} ({length})
              </option>
            ))}
          </select>
        </label>
      ))}
      {others.map(({ length, axis, name }) => {
        if (axis === slice.colour) return null;
        if (axis === slice.grid)
          return <Pager key={axis} {...slicing} noun={nounOf(layout, axis)} />;
        function showAll() {
          passFocusTo(".tm-map select");
          onChange({
            ...slice,
            grid: axis,
            page: axis === layout.grid && slice.page * MAPS_PER_PAGE < length ? slice.page : 0,
          });
        }
        return (
          <span key={axis} class="tm-stepper">
            <Stepper
              label={name || `axis ${axis}`}
              value={slice.index[axis] ?? 0}
              first={0}
              last={length - 1}
              onChange={(next) => onChange(withIndex(slice, axis, next(slice.index[axis] ?? 0)))}
            />
            {!isPlain && (
              <button
                type="button"
                class="tm-show-all"
                title="Show a small map of each"
                onClick={showAll}
              >
                All {grouped(length)}
              </button>
            )}
          </span>
        );
      })}
      {!isPlain && colour !== null && !drawn.includes(colour) && (
        <Checkbox
          label="in colour"
          title={`Draw axis ${colour} as red, green and blue`}
          checked={slice.colour !== null}
          onChange={(on) => {
            const grid = slice.grid === colour ? null : slice.grid;
            onChange({
              ...slice,
              page: 0,
              colour: on ? colour : null,
              grid: on ? grid : (grid ?? colour),
            });
          }}
        />
      )}
    </div>
  );
}

function Pager({ shape, slice, onChange, noun }: Slicing & { noun: string }) {
  const { page, sorted, grid } = slice;
  const length = lengthOf(shape, grid);
  const last = Math.ceil(length / MAPS_PER_PAGE) - 1;
  const turner = (by: number, label: string, sign: string) => (
    <button
      type="button"
      aria-label={label}
      aria-disabled={clamp(page + by, 0, last) === page}
      onClick={() => onChange({ ...slice, page: clamp(page + by, 0, last) })}
    >
      {sign}
    </button>
  );
  // Ranks count from 1, and positions from 0.
  const [from, to] = [page * MAPS_PER_PAGE, Math.min((page + 1) * MAPS_PER_PAGE, length) - 1];
  const range = sorted ? `the largest ${from + 1}–${to + 1}` : `${from}–${to}`;
  return (
    <>
      <span class="tm-stepper">
        {last > 0 && turner(-1, "Previous maps", "‹")}
        {last > 0 && `${range} of `}
        {grouped(length)} {noun === "query" ? "queries" : `${noun}s`}
        {last > 0 && turner(1, "Next maps", "›")}
      </span>
      <Checkbox
        label="largest first"
        title="Sort the maps by their largest magnitude"
        checked={sorted}
        onChange={(on) => onChange({ ...slice, sorted: on, page: 0 })}
      />
    </>
  );
}
