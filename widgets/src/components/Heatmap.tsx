import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { clamp, classes } from "../format";
import { coloursFor } from "../heatmap/colours";
import { paint } from "../heatmap/paint";
import { isWhole, panned, type Slice, whole, zoomed } from "../heatmap/slice";
import { Tile } from "../heatmap/tile";
import { useLatest } from "../hooks/useAnswer";
import { type Spot, useDrag } from "../hooks/useDrag";
import { useWidth } from "../hooks/useWidth";
import type { TileQuery, TileReply } from "../protocol";
import { Legend } from "./Legend";

interface Props {
  shape: number[];
  slice: Slice;
  onChange: (slice: Slice) => void;
  load: (query: TileQuery) => Promise<TileReply>;
}

const TALLEST = 264;
const LARGEST_CELL = { width: 110, height: 33 };
const SMALLEST_CELL = 2;

/** Two axes of a tensor. Dragging zooms in, and hovering reads an element. */
export function Heatmap({ shape, slice, onChange, load }: Props) {
  const [frame, room] = useWidth<HTMLDivElement>();
  const canvas = useRef<HTMLCanvasElement>(null);
  const [logarithmic, setLogarithmic] = useState<boolean | null>(null);
  const query = {
    index: slice.index,
    rows: { ...slice.rows, cells: TALLEST / SMALLEST_CELL },
    // Rounded, so that resizing the window does not ask again at every pixel.
    columns: { ...slice.columns, cells: Math.max(1, Math.floor(room / SMALLEST_CELL / 32)) * 32 },
  };
  const fetched = useLatest(room ? JSON.stringify(query) : "", async () =>
    room ? new Tile(query, await load(query)) : undefined,
  );
  const tile = fetched.value;
  const colours = useMemo(() => tile && coloursFor(tile.values, logarithmic), [tile, logarithmic]);
  const width = Math.min(room, (tile?.width ?? room) * LARGEST_CELL.width);
  const height = Math.min(TALLEST, (tile?.height ?? lengthOfRows(slice)) * LARGEST_CELL.height);
  useLayoutEffect(() => {
    if (canvas.current && tile && colours) paint(canvas.current, tile, colours, width, height);
  }, [tile, colours, width, height]);

  const { spot, box, handlers } = useDrag((from, to) => {
    if (tile) onChange(tile.between(from, to));
  });
  const zoom = (factor: number) => onChange(zoomed(slice, shape, factor));
  function onKeyDown(event: KeyboardEvent) {
    const pan = (down: number, across: number) => onChange(panned(slice, shape, down, across));
    const keys: Record<string, () => void> = {
      ArrowUp: () => pan(-1, 0),
      ArrowDown: () => pan(1, 0),
      ArrowLeft: () => pan(0, -1),
      ArrowRight: () => pan(0, 1),
      "+": () => zoom(0.5),
      "=": () => zoom(0.5),
      "-": () => zoom(2),
      "0": () => onChange(whole(slice, shape)),
    };
    if (!keys[event.key] || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    keys[event.key]?.();
  }

  return (
    <div class="tm-heatmap" ref={frame}>
      {fetched.problem && <p class="tm-problem">{fetched.problem}</p>}
      <div
        class={classes("tm-canvas", fetched.stale && "tm-stale")}
        style={{ width: `${width}px`, height: `${height}px` }}
      >
        <canvas
          ref={canvas}
          tabIndex={0}
          aria-label="Heatmap. Plus and minus zoom, and the arrow keys move."
          aria-busy={fetched.stale || !tile}
          onKeyDown={onKeyDown}
          onDblClick={() => onChange(whole(slice, shape))}
          {...handlers}
        />
        {box && <div class="tm-box" style={boxStyle(...box)} />}
      </div>
      <div class="tm-readout">{tile && (spot ? tile.describe(spot) : tile.caption())}</div>
      <div class="tm-controls">
        {colours && !colours.empty && <Legend colours={colours} onLogarithmic={setLogarithmic} />}
        <span class="tm-actions">
          <button
            type="button"
            aria-label="Zoom in"
            title="Zoom in, or drag over the map"
            onClick={() => zoom(0.5)}
          >
            +
          </button>
          <button
            type="button"
            aria-label="Zoom out"
            aria-disabled={isWhole(slice, shape)}
            onClick={() => zoom(2)}
          >
            −
          </button>
          <button
            type="button"
            aria-disabled={isWhole(slice, shape)}
            onClick={() => onChange(whole(slice, shape))}
          >
            Whole
          </button>
        </span>
      </div>
    </div>
  );
}

function lengthOfRows({ rows }: Slice): number {
  return rows.stop - rows.start;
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
