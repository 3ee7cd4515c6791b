import { useLayoutEffect, useRef } from "preact/hooks";
import { Problem } from "../components/Problem";
import { clamp, classes } from "../format";
import type { Colours } from "./colours";
import { paint } from "./paint";
import { panned, type Slice, type Slicing, whole, zoomed } from "./slice";
import { type Spot, useDrag } from "./useDrag";
import { TALLEST, type Tiled } from "./useTile";

interface Props extends Slicing {
  fetched: Tiled;
  colours?: Colours;
  /** Where to read an element: under the pointer, on this map or on one that moves with it. */
  spot: Spot | null;
  onSpot: (spot: Spot | null) => void;
}

const LARGEST_CELL = { width: 110, height: 33 };

/** Two axes of a tensor. Dragging zooms in, and hovering reads an element. */
export function HeatCanvas({ shape, slice, onChange, fetched, colours, spot, onSpot }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const { value: tile, room } = fetched;
  const width = Math.min(room, (tile?.width ?? room) * LARGEST_CELL.width);
  const height = Math.min(TALLEST, (tile?.height ?? lengthOfRows(slice)) * LARGEST_CELL.height);
  useLayoutEffect(() => {
    if (canvas.current && tile && colours) paint(canvas.current, tile, colours, width, height);
  }, [tile, colours, width, height]);

  const { box, handlers } = useDrag(spot, onSpot, (from, to) => {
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
    <>
      <Problem text={fetched.problem} />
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
    </>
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
