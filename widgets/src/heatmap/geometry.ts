/** How large maps are drawn, and which ticks fit beside them. All lengths are in pixels. */

import { scaleLinear } from "d3-scale";
import { clamp } from "../format";
import { holds, sizeOf } from "./slice";
import type { Edge, Tile } from "./tile";

export interface Size {
  width: number;
  height: number;
}

const TALLEST = 400;
const TALLEST_WITH_TOKENS = 640;
const LARGEST_CELL = 52;
/** The pitch at which every row or column can have its token. */
const LINE = 9.5;
const LETTER = 6;
const LONGEST_LABEL = 12;
/** Beyond this ratio of its sides, a tensor is a list of vectors more than a matrix. */
const WIDEST_SQUARE = 8;
const SMALLEST_MAP = 54;
const LARGEST_MAP = 240;
const GRID_HEIGHT = 540;
/** heatmap.css has the same two. */
const GRID_GAP = 6;
const GRID_LABEL = 16;

/** Cells are square, unless the map would then be a sliver or lose the tokens of its rows. */
export function mapSize({ rows, columns }: Tile, room: number): Size {
  const [down, across] = [sizeOf(rows), sizeOf(columns)];
  if (down === 1) return { width: Math.min(room, across === 1 ? 180 : across * 64), height: 36 };
  const tallest = rows.tokens ? clamp(down * 14, TALLEST, TALLEST_WITH_TOKENS) : TALLEST;
  const cell = Math.min(room / across, tallest / down, LARGEST_CELL);
  const isMatrix = Math.max(down / across, across / down) <= WIDEST_SQUARE;
  const losesTokens = rows.tokens && !columns.tokens && down * LINE <= tallest;
  if (cell >= 14 || (isMatrix && !losesTokens)) {
    return { width: across * cell, height: down * cell };
  }
  return { width: Math.min(room, across * LARGEST_CELL), height: Math.min(tallest, down * 20) };
}

/** The largest maps that keep the grid on one screen, but never too small for their tokens. */
export function gridSize({ rows, columns }: Tile, maps: number, room: number) {
  const [down, across] = [sizeOf(rows), sizeOf(columns)];
  const isMatrix = Math.max(down / across, across / down) <= WIDEST_SQUARE;
  const ratio = isMatrix ? down / across : down > across ? 2 : 0.5;
  const forTokens = rows.tokens ? (down * LINE) / ratio : 0;
  const least = Math.max(SMALLEST_MAP, forTokens <= LARGEST_MAP ? forTokens : 0);
  const widthAt = (perRow: number) =>
    Math.min((room + GRID_GAP) / perRow - GRID_GAP, LARGEST_MAP / Math.max(1, ratio / 2));
  const heightAt = (perRow: number) =>
    Math.ceil(maps / perRow) * (widthAt(perRow) * ratio + GRID_LABEL + GRID_GAP);
  let perRow = clamp(Math.floor((room + GRID_GAP) / (widthAt(1) + GRID_GAP)), 1, maps);
  while (perRow < maps && heightAt(perRow) > GRID_HEIGHT && widthAt(perRow + 1) >= least) perRow++;
  const width = Math.floor(widthAt(perRow));
  return { perRow, size: { width, height: width * ratio } };
}

/** The words before a map's number and its peak, less those that would cut the peak off. */
export function mapWords(noun: string, longestLabel: number, width: number): [string, string] {
  const fits = (words: string) => (longestLabel + words.length) * LETTER <= width;
  return [fits(`${noun} `) ? `${noun} ` : "", fits(`${noun} largest `) ? "largest " : ""];
}

/** The room for the ticks of the rows. */
export function leftGutter(rows: Edge): number {
  return rows.axis === null ? 0 : labelLength(rows) + 10;
}

/** The room for the ticks of the columns. */
export function bottomGutter(columns: Edge, width: number): number {
  return isSlanted(columns, width) ? labelLength(columns) * 0.87 + 14 : 18;
}

export function isSlanted(columns: Edge, width: number): boolean {
  return !!columns.tokens && width / sizeOf(columns) < labelLength(columns);
}

/** Every position if there is room, and otherwise round ones. */
export function ticksOf(edge: Edge, length: number, isAcross: boolean): number[] {
  if (edge.axis === null) return [];
  const isFlat = isAcross && !isSlanted(edge, length);
  const pitch = isFlat ? labelLength(edge) + 4 : edge.tokens ? LINE - 0.5 : 15;
  if (length / sizeOf(edge) >= pitch) {
    return Array.from({ length: sizeOf(edge) }, (_, n) => edge.start + n);
  }
  const count = length / (edge.tokens ? 1.6 * pitch : Math.max(2 * pitch, isAcross ? 44 : 30));
  const ticks = scaleLinear([edge.start, edge.stop], [0, 1]).ticks(Math.max(2, count));
  const inside = ticks.filter((tick) => Number.isInteger(tick) && holds(edge, tick));
  return inside.length ? inside : [edge.start];
}

/** How far along the edge an element's middle lies, as a percentage. */
export function along({ start, block, cells }: Edge, position: number): string {
  return `${(100 * (position - start + 0.5)) / block / cells}%`;
}

function labelLength({ stop, tokens }: Edge): number {
  const longest = (tokens ?? []).reduce((most, token) => Math.max(most, token?.length ?? 0), 0);
  return LETTER * (String(stop - 1).length + (tokens ? 1 + Math.min(longest, LONGEST_LABEL) : 0));
}
