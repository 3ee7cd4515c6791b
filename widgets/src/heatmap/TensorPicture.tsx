import { useState } from "preact/hooks";
import { Link } from "../components/Link";
import { brief, grouped } from "../format";
import type { Distribution, Layout, Overview } from "../protocol";
import { AxisPickers, nounOf } from "./AxisPickers";
import { useCursor } from "./HeatCanvas";
import { Heatmap } from "./Heatmap";
import { Histogram } from "./Histogram";
import { around, openingSlice, type Point, pointOf, type Slice, whole } from "./slice";
import type { Load } from "./useTiles";

interface Props {
  overview: Pick<Overview, "shape" | "layout" | "histogram">;
  load: Load;
}

/** Maps of any two axes, beside the histogram and the outliers of the whole tensor. */
export function TensorPicture({ overview: { shape, layout, histogram }, load }: Props) {
  return layout && histogram && <Picture {...{ shape, layout, load }} distribution={histogram} />;
}

interface Drawable {
  shape: number[];
  layout: Layout;
  distribution: Distribution;
  load: Load;
}

function Picture({ shape, layout, distribution, load }: Drawable) {
  const { nan, inf, masked, firstNan, firstInf, firstMasked, fill, largest } = distribution;
  const [slice, setSlice] = useState(() => openingSlice(shape, layout, firstNan ?? firstInf));
  const cursor = useCursor();
  function onChange(next: Slice) {
    const isTurned = next.rows.axis !== slice.rows.axis || next.columns.axis !== slice.columns.axis;
    if (isTurned || next.grid !== null) cursor.onPin(null);
    setSlice(next);
  }
  function show(index: number[], next: Slice) {
    cursor.onPin(pointOf(slice, index));
    setSlice(next);
  }
  const closeUp = (index: number[]) => (
    <Link title="Zoom to this element" onClick={() => show(index, around(slice, shape, index))}>
      [{index.join(", ")}]
    </Link>
  );
  const finder = (key: string, name: string, amount: number, first: number[] | null) =>
    first && (
      <p>
        <i class={`tm-key tm-key-${key}`} /> {grouped(amount)} {name}, first at {closeUp(first)}
      </p>
    );

  const { channel } = layout;
  const [top] = largest;
  // A list of ties, such as the heads whose first weight is 1, would single some out for nothing.
  const isRanked = largest.length === 1 || largest.some(({ value }) => value !== top?.value);
  const noun = channel === null ? "" : nounOf(layout, channel);
  const chosen = channel === null ? null : positionAlong(channel, slice, cursor.pinned);
  const slicing = { shape, slice, onChange };
  return (
    <div class="tm-picture">
      <div class="tm-map">
        <AxisPickers {...slicing} layout={layout} />
        <Heatmap {...slicing} {...{ layout, distribution, cursor, load }} />
      </div>
      <div class="tm-distribution">
        <div>
          <Histogram distribution={distribution} />
          {finder("nan", "NaN", nan, firstNan)}
          {finder("inf", "Inf", inf, firstInf)}
          {finder("masked", `masked (${brief(fill)})`, masked, firstMasked)}
        </div>
        <div>
          {top && (
            <p class="tm-largest">
              Largest element <strong>{brief(top.value)}</strong> at {closeUp(top.index)}
            </p>
          )}
          {top && channel !== null && isRanked && /^(channel|head)$/.test(noun) && (
            <table class="tm-channels" aria-label={`Largest ${noun}s`}>
              <caption>
                Largest {noun}s, of {grouped(shape[channel] ?? 0)} along axis {channel}
              </caption>
              <tbody>
                {largest.map(({ index, value }) => (
                  <tr key={index[channel]} aria-current={index[channel] === chosen}>
                    <th scope="row">
                      <Link
                        aria-label={`Show ${noun} ${index[channel]}`}
                        onClick={() => show(index, channelMap(slice, shape, channel, index))}
                      >
                        {index[channel]}
                      </Link>
                    </th>
                    <td class="tm-channel-bar">
                      <i
                        class={value < 0 ? "tm-negative" : ""}
                        style={{ width: `${100 * Math.abs(value / top.value)}%` }}
                      />
                    </td>
                    <td>{brief(value)}</td>
                    <td class="tm-faint">at [{index.join(", ")}]</td>
                  </tr>
                ))}
              </tbody>
            </table>
          )}
        </div>
      </div>
    </div>
  );
}

/** The channel's own map, or if it is a row or a column, all of it with its neighbours. */
function channelMap(slice: Slice, shape: number[], channel: number, index: number[]): Slice {
  const [near, all] = [around(slice, shape, index), whole(slice, shape)];
  const side = (name: "rows" | "columns") => (slice[name].axis === channel ? near : all)[name];
  const colour = slice.colour === channel ? null : slice.colour;
  return { ...near, rows: side("rows"), columns: side("columns"), colour };
}

function positionAlong(axis: number, slice: Slice, pinned: Point | null): number | null {
  if (axis === slice.rows.axis) return pinned?.row ?? null;
  if (axis === slice.columns.axis) return pinned?.column ?? null;
  return axis === slice.grid || axis === slice.colour ? null : (slice.index[axis] ?? null);
}
