/** The cells that the kernel sent for one window. Each holds one real element of the tensor. */

import { brief, clamp, exact, grouped } from "../format";
import type { Span, TileQuery, TileReply } from "../protocol";
import type { Side, Slice } from "./slice";
import type { Spot } from "./useDrag";

export class Tile {
  readonly width: number;
  readonly height: number;
  /** What the colours show: the values, or the modulus of complex ones. */
  readonly values: Float64Array;

  constructor(
    private readonly query: TileQuery,
    private readonly reply: TileReply,
  ) {
    this.width = reply.width;
    this.height = reply.height;
    this.values = new Float64Array(this.width * this.height).map((_, cell) => this.real(cell));
  }

  /** `[0, 3, 17] = 0.25`. */
  describe({ x, y }: Spot): string {
    const cell = cellAt(y, this.height) * this.width + cellAt(x, this.width);
    const { index, rows, columns } = this.query;
    const exactIndex = index.map((at, axis) => {
      if (axis === rows.axis) return rows.start + this.double(1, cell);
      return axis === columns.axis ? columns.start + this.double(2, cell) : at;
    });
    return `[${exactIndex.join(", ")}] = ${this.exactText(cell)}`;
  }

  /** The window in Python's notation, and what a cell stands for. */
  caption(): string {
    const { index, rows, columns } = this.query;
    const parts = index.map((at, axis) => {
      const span = [rows, columns].find((side) => side.axis === axis);
      return span ? `${span.start}:${span.stop}` : at;
    });
    const block = this.reply.rowBlock * this.reply.columnBlock;
    const sampling = `, each cell showing the largest magnitude among ${grouped(block)}`;
    return `[${parts.join(", ")}]${block > 1 ? sampling : ""}`;
  }

  /** The text to write in a cell, if each cell is one element. */
  cellText(cell: number): string {
    const { kind, rowBlock, columnBlock } = this.reply;
    if (rowBlock * columnBlock > 1 || kind === "complex128") return "";
    const isFloat = kind === "float32" || kind === "float64";
    return isFloat && this.values.length > 1 ? brief(this.real(cell)) : this.exactText(cell);
  }

  /** The slice that a box dragged over this tile covers. */
  between(from: Spot, to: Spot): Slice {
    const { index, rows, columns } = this.query;
    return {
      index,
      rows: covered(rows, this.height, this.reply.rowBlock, [from.y, to.y]),
      columns: covered(columns, this.width, this.reply.columnBlock, [from.x, to.x]),
    };
  }

  private exactText(cell: number): string {
    const { kind } = this.reply;
    if (kind === "bool") return this.integer(cell) ? "True" : "False";
    if (kind === "int64" || kind === "uint64") return String(this.integer(cell));
    if (kind !== "complex128") return exact(this.real(cell), kind === "float32");
    const imaginary = exact(this.double(0, 2 * cell + 1));
    return `${exact(this.double(0, 2 * cell))}${imaginary.startsWith("-") ? "" : "+"}${imaginary}j`;
  }

  private real(cell: number): number {
    const { kind } = this.reply;
    if (kind === "float32") return this.buffer(0).getFloat32(4 * cell, true);
    if (kind === "float64") return this.double(0, cell);
    if (kind !== "complex128") return Number(this.integer(cell));
    const parts = [this.double(0, 2 * cell), this.double(0, 2 * cell + 1)];
    return parts.some(Number.isNaN) ? Number.NaN : Math.hypot(...parts);
  }

  private integer(cell: number): bigint {
    const bits = this.buffer(0).getBigInt64(8 * cell, true);
    return this.reply.kind === "uint64" ? BigInt.asUintN(64, bits) : bits;
  }

  private double(buffer: number, position: number): number {
    return this.buffer(buffer).getFloat64(8 * position, true);
  }

  private buffer(position: number): DataView {
    return this.reply.buffers[position] as DataView;
  }
}

function cellAt(share: number, cells: number): number {
  return clamp(Math.floor(share * cells), 0, cells - 1);
}

function covered({ axis, start, stop }: Span, cells: number, block: number, ends: number[]): Side {
  const [first, last] = [cellAt(Math.min(...ends), cells), cellAt(Math.max(...ends), cells)];
  return { axis, start: start + first * block, stop: Math.min(stop, start + (last + 1) * block) };
}
