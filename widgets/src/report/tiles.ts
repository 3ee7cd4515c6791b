/** Answers a request for a map from what `report/tensors.py` took down. */

import { keyOf } from "../channel";
import { Tile } from "../heatmap/tile";
import type { Range, Span, TileQuery, TileReply } from "../protocol";
import type { Transcript } from "./Transcript";

/** Every element within `box`, in row-major order, in one buffer for each plane. */
interface Box extends Pick<TileReply, "kinds" | "buffers"> {
  box: Range[];
  shape: number[];
}

const EMPTY = new DataView(new ArrayBuffer(0));

export function tileOf(transcript: Transcript, request: string, given: TileQuery): TileReply {
  const { index, rows, columns, floor, colour, grid, ...subject } = given;
  const maps = transcript.all<TileQuery, TileReply>(request);
  const first = maps.find(({ parameters }) => viewOf(parameters) === viewOf(given));
  if (first) return first.result;
  const boxes = transcript
    .all<object, Box>("box")
    .filter(({ parameters }) => keyOf("", parameters) === keyOf("", subject))
    .map(({ result }) => result);
  const box = boxes.find((one) => isWithin(one, given));
  if (box) return cut(box, given);
  for (const { parameters, result } of maps) {
    // One map of the first grid.
    const axis = parameters.grid?.axis ?? 0;
    const map = result.positions.indexOf(index[axis] ?? 0);
    const through = parameters.index.map((at, own) => (own === axis ? (index[own] ?? 0) : at));
    const opened = { ...parameters, index: through, grid: null };
    if (map >= 0 && viewOf(opened) === viewOf(given)) return oneOf(result, map);
  }
  const within = boxes[0]?.box.map((range) => range.join(":")).join(", ");
  throw new Error(
    `Of this large tensor, the report holds only the first map, [${within}] and what is around the largest values.`,
  );
}

/** What a query shows, in however many cells. The index along a drawn axis has no effect. */
function viewOf({ rows, columns, index, floor: _, ...rest }: TileQuery): string {
  const drawn = [rows.axis, columns.axis, rest.colour, rest.grid?.axis];
  const spans = [rows, columns].map((span) => ({ ...span, cells: 0 }));
  return keyOf("", [rest, spans, index.filter((_, axis) => !drawn.includes(axis))]);
}

function oneOf(reply: TileReply, map: number): TileReply {
  const buffers = reply.buffers.map(({ buffer, byteLength }) => {
    const size = byteLength / reply.positions.length;
    return new DataView(buffer, map * size, size);
  });
  return { ...reply, positions: [], buffers };
}

function isWithin({ box, shape }: Box, { index, rows, columns, colour, grid }: TileQuery): boolean {
  // The maps are sorted among all, so then the box must reach from end to end.
  const maps = grid?.sorted ? { ...grid, start: 0, stop: shape[grid.axis] ?? 0 } : grid;
  const spans = [rows, columns, maps, { axis: colour, start: 0, stop: 3 }];
  return box.every(([low, high], axis) => {
    const at = index[axis] ?? 0;
    const { start, stop } = spans.find((span) => span?.axis === axis) ?? {
      start: at,
      stop: at + 1,
    };
    return low <= start && stop <= high;
  });
}

/** Each element gets a cell of its own. `Tile.within` then fits the cells to the room. */
function cut(box: Box, query: TileQuery): TileReply {
  const { grid } = query;
  if (!grid) return gather(box, query, []);
  if (!grid.sorted) return gather(box, query, range(grid.start, grid.stop));
  const all = gather(box, query, range(0, box.box[grid.axis]?.[1] ?? 0));
  const peaks = all.positions.map((map) => new Tile(query, all, map).magnitude());
  const order = all.positions.toSorted((a, b) => (peaks[b] ?? 0) - (peaks[a] ?? 0) || 0);
  return gather(box, query, order.slice(grid.start, grid.stop));
}

function gather({ box, kinds, buffers }: Box, query: TileQuery, positions: number[]): TileReply {
  const { index, rows, columns, colour, grid } = query;
  const lengths = box.map(([low, high]) => high - low);
  const strideOf = (axis: number | null | undefined) =>
    axis == null ? 0 : lengths.slice(axis + 1).reduce((a, b) => a * b, 1);
  const startOf = (axis: number) =>
    [rows, columns].find((span) => span.axis === axis)?.start ??
    (axis === colour || axis === grid?.axis ? 0 : (index[axis] ?? 0));
  const corner = box.reduce((sum, [low], axis) => sum + (startOf(axis) - low) * strideOf(axis), 0);
  const [height, width] = [rows, columns].map(({ start, stop }: Span) => stop - start) as Range;
  const [down, across] = [strideOf(rows.axis), strideOf(columns.axis)];
  const maps = grid ? positions.map((position) => position * strideOf(grid.axis)) : [0];

  function plane(source: DataView, offset: number): DataView {
    // Every kind is a whole number of 32-bit words.
    const words = new Uint32Array(source.buffer);
    const size = words.length / lengths.reduce((a, b) => a * b, 1);
    const cells = new Uint32Array(maps.length * height * width * size).map((_, word) => {
      const cell = Math.floor(word / size);
      const row = Math.floor(cell / width);
      const map = maps[Math.floor(row / height)] ?? 0;
      const element = corner + offset + map + (row % height) * down + (cell % width) * across;
      return words[element * size + (word % size)] ?? 0;
    });
    return new DataView(cells.buffer);
  }
  const planes =
    colour === null
      ? buffers.map((source) => plane(source, 0))
      : [0, 1, 2].map((own) => plane(buffers[0] as DataView, own * strideOf(colour)));
  return {
    ...{ height, width, rowBlock: 1, columnBlock: 1, positions },
    kinds: colour === null ? kinds : [...kinds, ...kinds, ...kinds],
    buffers: [...planes, EMPTY, EMPTY],
  };
}

function range(start: number, stop: number): number[] {
  return Array.from({ length: stop - start }, (_, n) => start + n);
}
