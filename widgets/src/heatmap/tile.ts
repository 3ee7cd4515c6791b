/** The cells that the kernel sent for one map. Each holds one real element of the tensor. */

import { brief, clamp, exact, grouped } from "../format";
import type { Span, TileQuery, TileReply, Token } from "../protocol";
import { holds, type Point, type Side } from "./slice";
import type { Spot } from "./useDrag";

/** The rows or the columns of a tile. */
export interface Edge extends Side {
  cells: number;
  /** How many elements one cell covers. */
  block: number;
  tokens: Token[] | null;
}

export class Tile {
  readonly rows: Edge;
  readonly columns: Edge;
  /** For each cell, its number in the reply. */
  private readonly sources: Uint32Array;

  /** A cell stands for so many of the reply's, `down` and `across`. */
  constructor(
    readonly query: TileQuery,
    readonly reply: TileReply,
    private readonly map: number,
    down = 1,
    across = 1,
  ) {
    const { height, width, rowBlock, columnBlock, tokens } = reply;
    this.rows = edge(query.rows, height, rowBlock, down, tokens?.rows);
    this.columns = edge(query.columns, width, columnBlock, across, tokens?.columns);
    this.sources = new Uint32Array(this.rows.cells * this.columns.cells);
    for (let row = 0; row < height; row++) {
      for (let column = 0; column < width; column++) {
        const cell = Math.floor(row / down) * this.columns.cells + Math.floor(column / across);
        const source = (map * height + row) * width + column;
        const isFirst = row % down === 0 && column % across === 0;
        if (isFirst || this.outranks(source, this.source(cell))) this.sources[cell] = source;
      }
    }
  }

  /** The same in at most so many cells. A cell narrower than a pixel could hide a NaN. */
  within(height: number, width: number): Tile {
    const down = Math.ceil(this.reply.height / Math.max(1, Math.floor(height)));
    const across = Math.ceil(this.reply.width / Math.max(1, Math.floor(width)));
    return down * across > 1 ? new Tile(this.query, this.reply, this.map, down, across) : this;
  }

  get size(): number {
    return this.sources.length;
  }

  /** Its place along the axis of its grid. */
  get position(): number {
    return this.reply.positions[this.map] ?? 0;
  }

  /** What the colours show: the value, or the modulus of a complex one. */
  value(cell: number, plane = 0): number {
    return this.real(this.source(cell), plane);
  }

  values(plane = 0): Float64Array {
    return new Float64Array(this.size).map((_, cell) => this.value(cell, plane));
  }

  /** The value that stands for the whole map, as a cell's does for its block. */
  peak(): number {
    const top = this.within(1, 1);
    const values = this.reply.kinds.map((_, plane) => top.value(0, plane));
    return values.reduce((best, value) => (this.rank(value) > this.rank(best) ? value : best));
  }

  /** What a grid is sorted by. */
  magnitude(): number {
    return this.rank(this.peak());
  }

  isMasked(value: number, plane: number): boolean {
    const { floor } = this.query;
    return floor !== null && value <= Number(floor) && !this.isDifference(plane);
  }

  /** The first element of the cell at `spot`. */
  pointAt({ x, y }: Spot): Point {
    return { row: startAt(this.rows, y), column: startAt(this.columns, x) };
  }

  cellOf(point: Point | null): number | null {
    const { rows, columns } = this;
    if (!point || !holds(rows, point.row) || !holds(columns, point.column)) return null;
    return cellAlong(rows, point.row) * columns.cells + cellAlong(columns, point.column);
  }

  /** The element that a cell shows. */
  pointOf(cell: number): Point {
    const { height, width, rowBlock, columnBlock, kinds } = this.reply;
    const source = this.source(cell);
    const [row, column] = [Math.floor(source / width) % height, source % width];
    return {
      row: this.rows.start + row * rowBlock + this.offset(kinds.length, rowBlock, source),
      column:
        this.columns.start +
        column * columnBlock +
        this.offset(kinds.length + 1, columnBlock, source),
    };
  }

  /** `[0, 3, 17] = 0.25`, and then its tokens. */
  describe(cell: number, plane = 0): string {
    const { row, column } = this.pointOf(cell);
    const planes = this.query.colour === null ? [plane] : [0, 1, 2];
    const values = planes.map((one) => this.exactText(this.source(cell), one));
    const [down, across] = [row - this.rows.start, column - this.columns.start];
    const own = this.reply.tokens?.cells?.[down]?.[across];
    const tokens = own ? [own] : [this.rows.tokens?.[down], this.columns.tokens?.[across]];
    const notes = [
      this.isMasked(this.value(cell, plane), plane) && "masked",
      tokens.flatMap((token) => (token ? `“${token}”` : [])).join(" → "),
    ];
    return [`${this.subscript(row, column)} = ${values.join(", ")}`, ...notes]
      .filter(Boolean)
      .join(" · ");
  }

  /** The window in Python's notation, and what a cell stands for. */
  caption(): string {
    const { rows, columns } = this;
    const range = ({ start, stop }: Side) => `${start}:${stop}`;
    const block = rows.block * columns.block;
    const kind = this.isDifference(0) ? "difference" : "magnitude";
    const sampling = `, each cell showing the largest ${kind} among ${grouped(block)}`;
    return this.subscript(range(rows), range(columns), ":") + (block > 1 ? sampling : "");
  }

  /** The text to write in a cell, if each cell is one element. `short` suits probabilities. */
  cellText(cell: number, plane: number, short: boolean): string {
    const kind = this.reply.kinds[plane];
    const value = this.value(cell, plane);
    if (this.rows.block * this.columns.block > 1 || kind === "complex128") return "";
    if (this.isMasked(value, plane)) return "";
    const isFloat = kind === "float32" || kind === "float64";
    if (isFloat && short && value >= 0 && value < 1) {
      // What would round to zero is left blank, since it is not zero.
      return value < 0.005 ? "" : value.toFixed(2).replace(/^0/, "");
    }
    return isFloat && this.size > 1 ? brief(value) : this.exactText(this.source(cell), plane);
  }

  /** The rows and columns that a box dragged over this tile covers. */
  between(from: Spot, to: Spot): Record<"rows" | "columns", Side> {
    return {
      rows: covered(this.rows, [from.y, to.y]),
      columns: covered(this.columns, [from.x, to.x]),
    };
  }

  private subscript(row: number | string, column: number | string, map?: string): string {
    const { index, colour, grid } = this.query;
    const parts = index.map((at, axis) => {
      if (axis === this.rows.axis) return row;
      if (axis === this.columns.axis) return column;
      if (axis === grid?.axis) return map ?? this.position;
      return axis === colour ? ":" : at;
    });
    return `[${parts.join(", ")}]`;
  }

  /** A comparison's planes are the difference, the reference and the candidate. */
  private isDifference(plane: number): boolean {
    return plane === 0 && this.query.colour === null && this.reply.kinds.length > 1;
  }

  /** The kernel's rule for which element a cell shows. */
  private outranks(source: number, rival: number): boolean {
    if (this.isDifference(0)) {
      const [ours, theirs] = [rankOf(this.real(source, 0)), rankOf(this.real(rival, 0))];
      if (ours || theirs) return ours > theirs;
      return this.rank(this.real(source, 1)) > this.rank(this.real(rival, 1));
    }
    return this.topRank(source) > this.topRank(rival);
  }

  private topRank(source: number): number {
    let top = 0;
    for (let plane = 0; plane < this.reply.kinds.length; plane++) {
      top = Math.max(top, this.rank(this.real(source, plane)));
    }
    return top;
  }

  private rank(value: number): number {
    return value <= Number(this.query.floor ?? Number.NaN) ? 0 : rankOf(value);
  }

  private exactText(source: number, plane: number): string {
    const kind = this.reply.kinds[plane];
    if (kind === "bool") return this.integer(source, plane) ? "True" : "False";
    if (kind === "int64" || kind === "uint64") return String(this.integer(source, plane));
    if (kind !== "complex128") return exact(this.real(source, plane), kind === "float32");
    const [real, imaginary] = this.parts(source, plane).map((part) => exact(part));
    return `${real}${imaginary?.startsWith("-") ? "" : "+"}${imaginary}j`;
  }

  private real(source: number, plane: number): number {
    const kind = this.reply.kinds[plane];
    if (kind === "float32") return this.buffer(plane).getFloat32(4 * source, true);
    if (kind === "float64") return this.buffer(plane).getFloat64(8 * source, true);
    if (kind !== "complex128") return Number(this.integer(source, plane));
    const parts = this.parts(source, plane);
    return parts.some(Number.isNaN) ? Number.NaN : Math.hypot(...parts);
  }

  private parts(source: number, plane: number): number[] {
    return [0, 8].map((part) => this.buffer(plane).getFloat64(16 * source + part, true));
  }

  private integer(source: number, plane: number): bigint {
    const bits = this.buffer(plane).getBigInt64(8 * source, true);
    return this.reply.kinds[plane] === "uint64" ? BigInt.asUintN(64, bits) : bits;
  }

  private offset(buffer: number, block: number, source: number): number {
    if (block === 1) return 0;
    const offsets = this.buffer(buffer);
    return block <= 256 ? offsets.getUint8(source) : offsets.getFloat64(8 * source, true);
  }

  private source(cell: number): number {
    return this.sources[cell] as number;
  }

  private buffer(position: number): DataView {
    return this.reply.buffers[position] as DataView;
  }
}

export function cellAlong({ start, block }: Edge, position: number): number {
  return Math.floor((position - start) / block);
}

/** NaN is above Inf, which is above every number. */
function rankOf(value: number): number {
  return Number.isNaN(value) ? Infinity : Math.min(Math.abs(value), Number.MAX_VALUE);
}

function edge(span: Span, cells: number, block: number, merged: number, tokens?: Token[] | null) {
  return {
    ...span,
    cells: Math.ceil(cells / merged),
    block: block * merged,
    tokens: tokens ?? null,
  };
}

function startAt({ start, cells, block }: Edge, share: number): number {
  return start + clamp(Math.floor(share * cells), 0, cells - 1) * block;
}

function covered(edge: Edge, ends: number[]): Side {
  const [first, last] = [startAt(edge, Math.min(...ends)), startAt(edge, Math.max(...ends))];
  return { axis: edge.axis, start: first, stop: Math.min(edge.stop, last + edge.block) };
}
