import { useMemo, useState } from "preact/hooks";
import { clamp } from "../format";
import type { Colours } from "./colours";
import { along, bottomGutter, leftGutter, mapSize } from "./geometry";
import { Plot } from "./Plot";
import { holds, lengthOf, type Point, panned, type Slicing, whole, zoomed } from "./slice";
import { cellAlong, type Tile } from "./tile";
import { type Spot, useDrag } from "./useDrag";

/** Which element is read: the one under the pointer, or else the one that was clicked or keyed. */
export function useCursor() {
  const [hovered, onHover] = useState<Spot | null>(null);
  const [pinned, onPin] = useState<Point | null>(null);
  return { hovered, onHover, pinned, onPin };
}

export type Cursor = ReturnType<typeof useCursor>;

interface Props extends Slicing {
  tile: Tile;
  plane?: number;
  stale: boolean;
  colours: Colours;
  room: number;
  cursor: Cursor;
  /** Columns to point out, the most notable first. */
  marks?: number[];
  /** The map on its left has the ticks of the rows. */
  sharesRows?: boolean;
}

const ARROWS: Record<string, [number, number]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
};
const RIGHT_MARGIN = 12;

/** Two axes of a tensor. Dragging zooms in. The pointer or the arrow keys read an element. */
export function HeatCanvas(props: Props) {
  const { shape, slice, onChange, plane, colours, cursor } = props;
  const left = props.sharesRows ? 0 : leftGutter(props.tile.rows);
  const size = mapSize(props.tile, Math.max(40, props.room - left - RIGHT_MARGIN));
  const tile = useMemo(
    () => props.tile.within(size.height, size.width),
    [props.tile, size.height, size.width],
  );
  const { hovered, onHover, pinned, onPin } = cursor;
  const cell = tile.cellOf(hovered ? tile.pointAt(hovered) : pinned);
  const pinnedCell = tile.cellOf(pinned);
  const { box, handlers } = useDrag(hovered, onHover, {
    onDrop: (from, to) => onChange({ ...slice, ...tile.between(from, to) }),
    onPick: (spot) => onPin(tile.pointOf(tile.cellOf(tile.pointAt(spot)) ?? 0)),
  });

  /** By one cell, and at the edge of a zoomed map the window follows. */
  function move(down: number, across: number) {
    const { rows, columns } = slice;
    if (!pinned || !holds(rows, pinned.row) || !holds(columns, pinned.column)) {
      return onPin({ row: rows.start, column: columns.start });
    }
    const row = clamp(pinned.row + down * tile.rows.block, 0, lengthOf(shape, rows.axis) - 1);
    const last = lengthOf(shape, columns.axis) - 1;
    const column = clamp(pinned.column + across * tile.columns.block, 0, last);
    onPin({ row, column });
    if (!holds(rows, row) || !holds(columns, column)) onChange(panned(slice, shape, down, across));
  }
  function zoom(factor: number) {
    // On the element that was read, which in a cell of many need not be the first.
    const centre = pinnedCell === null || props.stale ? pinned : tile.pointOf(pinnedCell);
    onPin(centre);
    onChange(zoomed(slice, shape, factor, centre));
  }
  function actionFor({ key, shiftKey }: KeyboardEvent): (() => void) | undefined {
    const arrow = ARROWS[key];
    if (arrow) return () => (shiftKey ? onChange(panned(slice, shape, ...arrow)) : move(...arrow));
    const { rows, columns } = slice;
    const row = pinned && holds(rows, pinned.row) ? pinned.row : rows.start;
    const column = pinned && holds(columns, pinned.column) ? pinned.column : columns.start;
    return {
      Home: () => onPin({ row, column: columns.start }),
      End: () => onPin({ row, column: columns.stop - 1 }),
      PageUp: () => onPin({ row: rows.start, column }),
      PageDown: () => onPin({ row: rows.stop - 1, column }),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      "0": () => onChange(whole(slice, shape)),
    }[key];
  }
  function onKeyDown(event: KeyboardEvent) {
    const action = actionFor(event);
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    onHover(null);
    action();
  }

  const marks = spaced(props.marks ?? [], tile, size.width);
  const padding = `${marks.length ? 18 : 4}px 0 ${bottomGutter(tile.columns, size.width)}px ${left}px`;
  return (
    <>
      <div style={{ padding }}>
        <Plot
          {...{ tile, plane, colours, size }}
          ticks={props.sharesRows ? { rows: false, columns: true } : undefined}
          canvas={{
            tabIndex: 0,
            "aria-label": "Heatmap. The arrow keys read its elements, and plus and minus zoom.",
            "aria-busy": props.stale,
            onKeyDown,
            onDblClick: () => onChange(whole(slice, shape)),
            ...handlers,
          }}
        >
          {marks.map((column) => (
            <span key={column} class="tm-outlier" style={{ left: along(tile.columns, column) }}>
              {column}
            </span>
          ))}
          {cell !== null && <span class="tm-box tm-cursor" style={cellStyle(tile, cell)} />}
          {box && <span class="tm-box" style={boxStyle(...box)} />}
        </Plot>
      </div>
      <div class="tm-readout" aria-live={hovered ? "off" : "polite"}>
        {cell === null ? tile.caption() : tile.describe(cell, plane)}
      </div>
    </>
  );
}

/** Those in sight whose labels do not touch that of a more notable one. */
function spaced(columns: number[], { columns: edge }: Tile, width: number): number[] {
  const gap = (7 * String(edge.stop).length + 4) * (edge.cells / width);
  const kept: number[] = [];
  for (const column of columns.filter((column) => holds(edge, column))) {
    const isNear = (other: number) =>
      Math.abs(cellAlong(edge, other) - cellAlong(edge, column)) < gap;
    if (!kept.some(isNear)) kept.push(column);
  }
  return kept;
}

function cellStyle({ rows, columns }: Tile, cell: number) {
  const [row, column] = [Math.floor(cell / columns.cells), cell % columns.cells];
  return boxStyle(
    { x: column / columns.cells, y: row / rows.cells },
    { x: (column + 1) / columns.cells, y: (row + 1) / rows.cells },
  );
}

function boxStyle(from: Spot, to: Spot) {
  const percent = (share: number) => `${clamp(share, 0, 1) * 100}%`;
  return {
    left: percent(Math.min(from.x, to.x)),
    top: percent(Math.min(from.y, to.y)),
    width: percent(Math.abs(from.x - to.x)),
    height: percent(Math.abs(from.y - to.y)),
  };
}
