import { useLatest } from "../hooks/useAnswer";
import { useWidth } from "../hooks/useWidth";
import type { TileQuery, TileReply } from "../protocol";
import type { Slice } from "./slice";
import { Tile } from "./tile";

export const TALLEST = 264;
const SMALLEST_CELL = 2;

/** The cells of `slice`, as many as fit the element that is given `frame` as its ref. */
export function useTile(slice: Slice, load: (query: TileQuery) => Promise<TileReply>) {
  const [frame, room] = useWidth<HTMLDivElement>();
  const query = {
    index: slice.index,
    rows: { ...slice.rows, cells: TALLEST / SMALLEST_CELL },
    // Rounded, so that resizing the window does not ask again at every pixel.
    columns: { ...slice.columns, cells: Math.max(1, Math.floor(room / SMALLEST_CELL / 32)) * 32 },
  };
  const fetched = useLatest(room ? JSON.stringify(query) : "", async () =>
    room ? new Tile(query, await load(query)) : undefined,
  );
  return { ...fetched, frame, room };
}

export type Tiled = ReturnType<typeof useTile>;
