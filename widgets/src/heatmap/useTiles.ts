import { useLatest } from "../hooks/useAnswer";
import type { Figure, TileQuery, TileReply } from "../protocol";
import { lengthOf, MAPS_PER_PAGE, type Slice, sizeOf } from "./slice";
import { Tile } from "./tile";

export type Load = (query: TileQuery) => Promise<TileReply>;

/** The maps of `slice`: one, or a page of a grid. */
export function useTiles(shape: number[], slice: Slice, floor: Figure, load: Load) {
  const query = queryFor(shape, slice, floor);
  return useLatest(JSON.stringify(query), async () => {
    const reply = await load(query);
    const maps = Math.max(1, reply.positions.length);
    return Array.from({ length: maps }, (_, map) => new Tile(query, reply, map));
  });
}

/** It does not depend on the room, so resizing asks for nothing. `Tile.within` fits the cells. */
function queryFor(shape: number[], slice: Slice, floor: Figure): TileQuery {
  const { index, rows, columns, colour, grid: axis, sorted } = slice;
  const start = slice.page * MAPS_PER_PAGE;
  const stop = Math.min(start + MAPS_PER_PAGE, lengthOf(shape, axis));
  const maps = axis === null ? 1 : Math.min(MAPS_PER_PAGE, lengthOf(shape, axis));
  const cells = maps <= 4 ? 256 : maps <= 16 ? 128 : 56;
  const isWide = maps === 1 && sizeOf(columns) > 2 * sizeOf(rows);
  return {
    index,
    rows: { ...rows, cells },
    columns: { ...columns, cells: isWide ? 384 : cells },
    floor,
    colour,
    grid: axis === null ? null : { axis, start, stop, sorted },
  };
}
