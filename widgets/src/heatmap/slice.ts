/** Which part of a tensor the heatmap shows, and the ways to change that. */

import { clamp } from "../format";
import type { Layout } from "../protocol";

/** A side without an axis, as a vector's rows, has the one position 0. */
export interface Side {
  axis: number | null;
  start: number;
  stop: number;
}

export interface Slice {
  /** The position along each axis that is not drawn. */
  index: number[];
  rows: Side;
  columns: Side;
  /** The axis that is drawn as red, green and blue. */
  colour: number | null;
  /** The axis that has a small map for each position. */
  grid: number | null;
  /** These two outlast the grid, so that it comes back as it was left. */
  page: number;
  sorted: boolean;
}

/** A slice, and what it takes to change it. */
export interface Slicing {
  shape: number[];
  slice: Slice;
  onChange: (slice: Slice) => void;
}

/** An element among the rows and columns. */
export interface Point {
  row: number;
  column: number;
}

export const MAPS_PER_PAGE = 64;
const CLOSE_UP = { rows: 8, columns: 10 };

/** It passes through the element `through`. A grid of several pages opens on its largest maps. */
export function openingSlice(shape: number[], layout: Layout, through: number[] | null): Slice {
  return {
    index: through ?? shape.map(() => 0),
    rows: fullSide(shape, layout.rows),
    columns: fullSide(shape, layout.columns),
    colour: layout.coloured ? layout.colour : null,
    grid: layout.grid,
    page: 0,
    sorted: lengthOf(shape, layout.grid) > MAPS_PER_PAGE,
  };
}

/** Draw `axis` along `side`. If the other side has it, the two swap. */
export function withAxis(slice: Slice, shape: number[], side: "rows" | "columns", axis: number) {
  const other = side === "rows" ? "columns" : "rows";
  if (slice[other].axis === axis) return { ...slice, rows: slice.columns, columns: slice.rows };
  const unless = (used: number | null) => (used === axis ? null : used);
  const [grid, colour] = [unless(slice.grid), unless(slice.colour)];
  return { ...slice, grid, colour, [side]: fullSide(shape, axis) };
}

export function withIndex(slice: Slice, axis: number, position: number): Slice {
  return { ...slice, index: slice.index.map((at, n) => (n === axis ? position : at)) };
}

export function whole(slice: Slice, shape: number[]): Slice {
  return eachSide(slice, (side) => fullSide(shape, side.axis));
}

export function isWhole(slice: Slice, shape: number[]): boolean {
  return [slice.rows, slice.columns].every((side) => sizeOf(side) === lengthOf(shape, side.axis));
}

/** Zooming in leaves a side alone once it is short enough to read. */
export function zoomed(slice: Slice, shape: number[], factor: number, on?: Point | null): Slice {
  return eachSide(slice, (side, name) => {
    const size = Math.max(Math.ceil(sizeOf(side) * factor), Math.min(sizeOf(side), CLOSE_UP[name]));
    const centre = on ? (name === "rows" ? on.row : on.column) : (side.start + side.stop) / 2;
    return centred(shape, side, centre, size);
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
  return eachSide({ ...slice, index, grid: null }, (side, name) =>
    centred(shape, side, positionOn(side, index), CLOSE_UP[name]),
  );
}

export function pointOf({ rows, columns }: Slice, index: number[]): Point {
  return { row: positionOn(rows, index), column: positionOn(columns, index) };
}

export function holds({ start, stop }: Side, position: number): boolean {
  return start <= position && position < stop;
}

export function lengthOf(shape: number[], axis: number | null): number {
  return axis === null ? 1 : (shape[axis] ?? 1);
}

export function sizeOf({ start, stop }: Side): number {
  return stop - start;
}

function positionOn({ axis }: Side, index: number[]): number {
  return axis === null ? 0 : (index[axis] ?? 0);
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
