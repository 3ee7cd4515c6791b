import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { classes } from "../format";
import type { Colours } from "./colours";
import { along, isSlanted, type Size, ticksOf } from "./geometry";
import { paint } from "./paint";
import { sizeOf } from "./slice";
import type { Edge, Tile } from "./tile";

interface Props {
  tile: Tile;
  plane?: number;
  colours: Colours;
  size: Size;
  /** In a grid, only the outer maps have ticks. */
  ticks?: { rows: boolean; columns: boolean };
  canvas?: JSX.IntrinsicElements["canvas"];
  children?: ComponentChildren;
}

/** One map. Its ticks hang outside it, in room that the caller leaves. */
export function Plot({ tile, plane = 0, colours, size, ticks, canvas, children }: Props) {
  const ref = useRef<HTMLCanvasElement>(null);
  const { width, height } = size;
  useLayoutEffect(() => {
    if (ref.current) paint(ref.current, tile, plane, colours, { width, height });
  }, [tile, plane, colours, width, height]);
  return (
    <span class="tm-canvas" style={{ width: `${width}px`, height: `${height}px` }}>
      <canvas ref={ref} {...canvas} />
      {ticks?.rows !== false && <Ticks edge={tile.rows} length={height} isAcross={false} />}
      {ticks?.columns !== false && (
        <Ticks edge={tile.columns} length={width} isAcross margin={ticks ? 14 : 0} />
      )}
      {children}
    </span>
  );
}

interface TickProps {
  edge: Edge;
  length: number;
  isAcross: boolean;
  /** The room at the end that stays free of numbers, which would run into the next map's. */
  margin?: number;
}

function Ticks({ edge, length, isAcross, margin = 0 }: TickProps) {
  const last = edge.stop - (edge.tokens ? 0 : (margin * sizeOf(edge)) / length) - 0.5;
  const ticks = ticksOf(edge, length, isAcross).filter(
    (tick) => tick <= Math.max(last, edge.start),
  );
  const side = isAcross ? "tm-column-ticks" : "tm-row-ticks";
  const digits = { minWidth: `${String(edge.stop - 1).length}ch` };
  return (
    <span class={classes(side, isAcross && isSlanted(edge, length) && "tm-slanted")} aria-hidden>
      {ticks.map((position) => {
        const token = edge.tokens?.[position - edge.start];
        return (
          <span key={position} style={{ [isAcross ? "left" : "top"]: along(edge, position) }}>
            <span>
              {token && <bdi>{token}</bdi>}
              <i style={edge.tokens ? digits : undefined}>{position}</i>
            </span>
          </span>
        );
      })}
    </span>
  );
}
