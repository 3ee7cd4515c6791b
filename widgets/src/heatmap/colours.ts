import { type RGBColor, rgb } from "d3-color";
import { scaleLinear } from "d3-scale";
import { clamp } from "../format";
import type { Distribution, Figure } from "../protocol";

/** What a scale of colours has to span. */
export type Extent = Pick<Distribution, "low" | "high" | "typical">;

export interface Colours extends Extent {
  logarithmic: boolean;
  /** Evenly spaced colours from `low` to `high`, for the legend. */
  ramp: string[];
  /** How far along the legend a value lies, from 0 to 1. */
  shareOf: (value: number) => number;
  of: (value: number) => RGBColor;
  /** A pixel from its three channels, which all go from black at `low` to full at `high`. */
  mix: (channels: number[]) => RGBColor;
}

// The keys in heatmap.css have the same three colours.
const NAN = rgb("#e040c8");
const INF = rgb("#2fc954");
export const MASKED = rgb("#8f8a7a");
const LEVELS = 255;
const OUTLIER_RATIO = 10;

/** Zero is near the colour of the page, and a tenth of the largest value is already plain to see. */
const STOPS = [0, 0.17, 0.34, 0.44, 0.5, 0.56, 0.66, 0.83, 1];
const ON_LIGHT = scaleLinear(
  STOPS,
  "#5c0018 #bb2530 #ee8a68 #fbcdb6 #fafafa #bfdcf0 #6fb0da #2168b0 #04255a".split(" "),
);
const ON_DARK = scaleLinear(
  STOPS,
  "#ffe9d2 #ff8f5a #b5402e #5c2622 #17181c #1a3762 #2266bd #55b4ff #e4f8ff".split(" "),
);

/** The extent of the values that are finite and above `floor`, if there are any. */
export function extentOf(planes: Float64Array[], floor: Figure): Extent | null {
  const all = Float64Array.from(planes.flatMap((values) => Array.from(values)));
  const values = all
    .filter((value) => value < Infinity && value > Number(floor ?? -Infinity))
    .sort();
  const sizes = values.map(Math.abs).filter((size) => size > 0);
  const typical = sizes.sort()[Math.floor(0.9 * (sizes.length - 1))] ?? 1;
  return values.length ? { low: values[0] ?? 0, high: values.at(-1) ?? 0, typical } : null;
}

/** Red below zero and blue above, equally strong for equal magnitudes. */
export function coloursFor(extent: Extent, wantsLogarithm: boolean | null, dark: boolean): Colours {
  const { low, high } = extent;
  const largest = Math.max(-low, high) || 1;
  const typical = extent.typical || largest;
  const hasOutliers = largest > OUTLIER_RATIO * typical;
  const logarithmic = wantsLogarithm ?? hasOutliers;
  // The bulk stays pale beside outliers. Without any, the user is asking to see the small values.
  const knee = typical * (hasOutliers ? Math.min(4, (largest / typical / 100) ** 0.4) : 1 / 30);
  // Dividing first keeps the difference of two huge values finite.
  const bend = (value: number) =>
    logarithmic ? Math.asinh(clamp(value / knee, -1e300, 1e300)) : value / largest;
  const [from, to] = [bend(low), bend(high)];
  // Values of one sign get the whole of their half of the palette.
  const zero = from === to ? 0 : clamp(0, from, to);
  const reach = Math.max(zero - from, to - zero) * (from === to ? 2 : 1) || 1;
  const palette = Array.from({ length: LEVELS }, (_, level) =>
    rgb((dark ? ON_DARK : ON_LIGHT)(level / (LEVELS - 1))),
  );
  const ofBent = (bent: number) =>
    palette[Math.round(((clamp((bent - zero) / reach, -1, 1) + 1) / 2) * (LEVELS - 1))] as RGBColor;
  const special = (value: number) => (Number.isNaN(value) ? NAN : INF);
  const level = (value: number) => (255 * (value - low)) / (high - low || 1);
  return {
    ...extent,
    logarithmic,
    ramp: Array.from({ length: 33 }, (_, n) => String(ofBent(from + ((to - from) * n) / 32))),
    shareOf: (value) => (from === to ? 0.5 : (bend(value) - from) / (to - from)),
    of: (value) => (Number.isFinite(value) ? ofBent(bend(value)) : special(value)),
    mix([red = 0, green = 0, blue = 0]) {
      const sum = red + green + blue;
      return Number.isFinite(sum) ? rgb(level(red), level(green), level(blue)) : special(sum);
    },
  };
}
