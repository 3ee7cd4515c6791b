import { useMemo, useState } from "preact/hooks";
import { coloursFor } from "./colours";
import type { Tile } from "./tile";

/** One scale of colours for these tiles, and the way to make it logarithmic. */
export function useColours(...tiles: (Tile | undefined)[]) {
  const [logarithmic, onLogarithmic] = useState<boolean | null>(null);
  const colours = useMemo(() => {
    const values = tiles.flatMap((tile) => (tile ? Array.from(tile.values) : []));
    return values.length ? coloursFor(Float64Array.from(values), logarithmic) : undefined;
  }, [...tiles, logarithmic]);
  return { colours, onLogarithmic };
}

export type Colouring = ReturnType<typeof useColours>;
