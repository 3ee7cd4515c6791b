import { type RGBColor, rgb } from "d3-color";
import { interpolateBlues, interpolateRdBu } from "d3-scale-chromatic";
import { clamp } from "../format";

export interface Colours {
  low: number;
  high: number;
  logarithmic: boolean;
  /** No value is finite, so there is no scale to explain. */
  empty: boolean;
  /** Evenly spaced colours from `low` to `high`, for the legend. */
  ramp: string[];
  of: (value: number) => RGBColor;
}

// The keys in pictures.css have the same two colours.
const NAN = rgb("#e040c8");
const INF = rgb("#2fc954");
const LEVELS = 255;
const OUTLIER_RATIO = 50;

/** Red to blue around zero where the signs differ, else white to blue. */
export function coloursFor(values: Float64Array, wantsLogarithm: boolean | null): Colours {
  const finite = values.filter(Number.isFinite).sort();
  const sizes = finite
    .map(Math.abs)
    .filter((size) => size > 0)
    .sort();
  const [least, greatest] = [finite[0] ?? 0, finite.at(-1) ?? 0];
  const [typical, largest] = [sizes[sizes.length >> 1] ?? 1, sizes.at(-1) ?? 1];
  const diverging = least < 0 && greatest > 0;
  const [low, high] = diverging ? [-largest, largest] : [least, greatest];
  const logarithmic = wantsLogarithm ?? largest > OUTLIER_RATIO * typical;
  // Dividing first keeps the difference of two huge values finite.
  const bend = (value: number) =>
    logarithmic ? Math.asinh(clamp((2 * value) / typical, -1e300, 1e300)) : value / largest;
  const [from, span] = [bend(low), bend(high) - bend(low)];
  const palette = Array.from({ length: LEVELS }, (_, level) => {
    const share = level / (LEVELS - 1);
    if (diverging) return rgb(interpolateRdBu(share));
    return rgb(least < 0 ? interpolateRdBu(share / 2) : interpolateBlues(share));
  });
  return {
    low,
    high,
    logarithmic,
    empty: finite.length === 0,
    ramp: palette.filter((_, level) => level % 16 === 0 || level === LEVELS - 1).map(String),
    of(value) {
      if (!Number.isFinite(value)) return Number.isNaN(value) ? NAN : INF;
      const share = span ? (bend(value) - from) / span : Number(value > 0) / 2;
      return palette[clamp(Math.round(share * (LEVELS - 1)), 0, LEVELS - 1)] as RGBColor;
    },
  };
}
