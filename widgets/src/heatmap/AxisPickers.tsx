import { Stepper } from "../components/Stepper";
import { type Slicing, withAxis } from "./slice";

/** Which axes are drawn, and the index along each of the others. */
export function AxisPickers({ shape, slice, onChange }: Slicing) {
  if (shape.length < 2) return null;
  const axes = shape.map((length, axis) => ({ length, axis }));
  const fixed = axes.filter(
    ({ length, axis }) => length > 1 && axis !== slice.rows.axis && axis !== slice.columns.axis,
  );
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
            {axes.map(({ length, axis }) => (
              <option key={axis} value={axis}>
                axis {axis} ({length})
              </option>
            ))}
          </select>
        </label>
      ))}
      {fixed.map(({ length, axis }) => (
        <Stepper
          key={axis}
          label={`axis ${axis}`}
          value={slice.index[axis] ?? 0}
          first={0}
          last={length - 1}
          onChange={(next) =>
            onChange({ ...slice, index: slice.index.map((at, n) => (n === axis ? next(at) : at)) })
          }
        />
      ))}
    </div>
  );
}
