/** Which part of a tensor the heatmap shows, and the ways to change that. */

import { clamp } from "../format";

export interface Range {
  start: number;
  stop: number;
}

/** A side without an axis, as a vector's rows, has the one position 0. */
export interface Side extends Range {
  axis: number | null;
}

export interface Slice {
  /** The position along each axis that is not drawn. */
  index: number[];
  rows: Side;
  columns: Side;
}

/** A slice, and what it takes to change it. */
export interface Slicing {
  shape: number[];
  slice: Slice;
  onChange: (slice: Slice) => void;
}

const CLOSE_UP = { rows: 8, columns: 10 };

/** The last two axes that are longer than 1, through the element `through` if there is one. */
export function openingSlice(shape: number[], through: number[] | null): Slice {
  const axes = shape.map((_, axis) => axis);
  const longLast = [...axes.filter((n) => shape[n] === 1), ...axes.filter((n) => shape[n] !== 1)];
  return {
    index: through ?? shape.map(() => 0),
    rows: fullSide(shape, longLast.at(-2) ?? null),
    columns: fullSide(shape, longLast.at(-1) ?? null),
  };
}

/** Draw `axis` along `side`. If the other side has it, the two swap. */
export function withAxis(slice: Slice, shape: number[], side: "rows" | "columns", axis: number) {
  const other = side === "rows" ? "columns" : "rows";
  if (slice[other].axis === axis) return { ...slice, rows: slice.columns, columns: slice.rows };
  return { ...slice, [side]: fullSide(shape, axis) };
}

export function whole(slice: Slice, shape: number[]): Slice {
  return eachSide(slice, (side) => fullSide(shape, side.axis));
}

export function isWhole(slice: Slice, shape: number[]): boolean {
  return [slice.rows, slice.columns].every((side) => sizeOf(side) === lengthOf(shape, side.axis));
}

/** Zooming in leaves a side alone once it is short enough to read. */
export function zoomed(slice: Slice, shape: number[], factor: number): Slice {
  return eachSide(slice, (side, name) => {
    const size = Math.max(Math.ceil(sizeOf(side) * factor), Math.min(sizeOf(side), CLOSE_UP[name]));
    return centred(shape, side, (side.start + side.stop) / 2, size);
  });
}

/** Move by half a window. */
export function panned(slice: Slice, shape: number[], down: number, across: number): Slice {
  return eachSide(slice, (side, name) => {
    const shift = (name === "rows" ? down : across) * Math.ceil(sizeOf(side) / 2);
    return centred(shape, side, (side.start + side.stop) / 2 + shift, sizeOf(side));
  });
}

/** A close-up of one element. */
export function around(slice: Slice, shape: number[], index: number[]): Slice {
  return eachSide({ ...slice, index }, (side, name) =>
    centred(shape, side, side.axis === null ? 0 : (index[side.axis] ?? 0), CLOSE_UP[name]),
  );
}

function eachSide(slice: Slice, change: (side: Side, name: "rows" | "columns") => Side): Slice {
  return { ...slice, rows: change(slice.rows, "rows"), columns: change(slice.columns, "columns") };
}

function centred(shape: number[], { axis }: Side, centre: number, wanted: number): Side {
  const length = lengthOf(shape, axis);
  const size = Math.min(wanted, length);
  const start = clamp(Math.round(centre - size / 2), 0, length - size);
  return { axis, start, stop: start + size };
}

function fullSide(shape: number[], axis: number | null): Side {
  return { axis, start: 0, stop: lengthOf(shape, axis) };
}

function lengthOf(shape: number[], axis: number | null): number {
  return axis === null ? 1 : (shape[axis] ?? 1);
}

function sizeOf({ start, stop }: Range): number {
  return stop - start;
}
