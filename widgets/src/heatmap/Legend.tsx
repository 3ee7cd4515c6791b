import { Checkbox } from "../components/Checkbox";
import { brief } from "../format";
import type { Colours } from "./colours";
import type { Colouring } from "./useColours";

export function Legend({
  colours,
  onLogarithmic,
  isEmpty,
  isImage,
}: Colouring & { isImage?: boolean }) {
  if (isEmpty) return null;
  const { low, high, ramp, shareOf } = colours;
  // Three digits would make the ends of a narrow range look equal.
  const written = low < high && brief(low) === brief(high) ? String : brief;
  const stops = isImage ? ["#000", "#fff"] : ramp;
  return (
    <>
      <span class="tm-legend">
        {isImage && "red, green and blue, each from "}
        {written(low)}
        <i style={{ background: `linear-gradient(to right, ${stops.join(", ")})` }}>
          {(isImage ? [] : innerTicks(colours)).map((tick) => (
            <span key={tick} style={{ left: `${100 * shareOf(tick)}%` }}>
              {brief(tick)}
            </span>
          ))}
        </i>
        {written(high)}
      </span>
      {!isImage && (
        <Checkbox
          label="log colours"
          title="Spread the colours over small values too, so that outliers do not hide them"
          checked={colours.logarithmic}
          onChange={onLogarithmic}
        />
      )}
    </>
  );
}

/** Zero, and on a log scale the powers of ten that have room. */
function innerTicks({ low, high, logarithmic, shareOf }: Colours): number[] {
  const top = Math.floor(Math.log10(Math.max(-low, high)));
  const powers = Array.from({ length: logarithmic ? 8 : 0 }, (_, n) => 10 ** (top - n));
  const ticks: number[] = [];
  for (const tick of [0, ...powers.flatMap((power) => [power, -power])]) {
    const isClear = ticks.every((other) => Math.abs(shareOf(other) - shareOf(tick)) > 0.22);
    if (low < tick && tick < high && isClear) ticks.push(tick);
  }
  return ticks;
}
