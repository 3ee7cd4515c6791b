import type { Figure } from "./protocol";

// Halves go to the even neighbour, as in Python, so that a table agrees with the verdict above it.
const PLAIN = { roundingMode: "halfEven", useGrouping: false } as const;
const WHOLE = new Intl.NumberFormat("en-US", { ...PLAIN, maximumFractionDigits: 0 });
const SIGNIFICANT = new Intl.NumberFormat("en-US", { ...PLAIN, maximumSignificantDigits: 3 });

/** Three significant digits, and whole numbers below a million in full, as in the text views. */
export function brief(figure: Figure): string {
  if (figure === null) return "";
  const value = Number(figure);
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return nonFinite(value);
  if (size >= 100 && size < 1e6) return WHOLE.format(value);
  if (size === 0) return "0";
  return size >= 1e-3 && size < 100 ? SIGNIFICANT.format(value) : scientific(value);
}

/** `1.5e-7`, `1e5`. */
export function scientific(value: number): string {
  return value
    .toExponential(2)
    .replace(/\.?0+e/, "e")
    .replace("e+", "e");
}

/** The shortest digits that read back as the same number. */
export function exact(value: number, single = false): string {
  if (!Number.isFinite(value)) return nonFinite(value);
  if (Object.is(value, -0)) return "-0";
  if (!single || (Number.isInteger(value) && Math.abs(value) < 1e15)) return String(value);
  for (let digits = 1; digits <= 9; digits++) {
    const rounded = Number(value.toPrecision(digits));
    if (Math.fround(rounded) === value) return String(rounded);
  }
  return String(value);
}

export function grouped(amount: number): string {
  return amount.toLocaleString("en-US");
}

export function counted(amount: number, noun: string): string {
  return `${grouped(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

export function clamp(value: number, low: number, high: number): number {
  return Math.max(low, Math.min(high, value));
}

export function classes(...names: (string | false | null | undefined)[]): string {
  return names.filter(Boolean).join(" ");
}

function nonFinite(value: number): string {
  if (Number.isNaN(value)) return "NaN";
  return value > 0 ? "Inf" : "-Inf";
}

/** `950`, `1.23 k`, `135 M`. */
export function prefixed(amount: number): string {
  return scaled(amount, ["", "k", "M", "G", "T", "P"]);
}

export function byteSize(bytes: number): string {
  return scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
}

export function duration(seconds: number): string {
  return scaled(seconds * 1e6, ["µs", "ms", "s"]);
}

/** Each unit is a thousand times the one before. */
function scaled(amount: number, [unit, ...larger]: string[]): string {
  if (amount >= 999.5 && larger.length) return scaled(amount / 1000, larger);
  return `${SIGNIFICANT.format(amount)} ${unit}`.trim();
}
