import { useMemo, useState } from "preact/hooks";
import { brief, clamp } from "../format";
import type { Colours } from "./colours";
import { bottomGutter, gridSize, leftGutter, mapWords } from "./geometry";
import { Plot } from "./Plot";
import type { Tile } from "./tile";
import { spotOf } from "./useDrag";

interface Props {
  tiles: Tile[];
  /** What one map is of: `channel`, `head`. */
  noun: string;
  stale: boolean;
  colours: Colours;
  room: number;
  onOpen: (position: number) => void;
}

/** A small map for each channel or head, all on one scale. It is one stop for the Tab key. */
export function MapGrid({ tiles, noun, stale, colours, room, onOpen }: Props) {
  const first = tiles[0] as Tile;
  const left = leftGutter(first.rows);
  const { perRow, size } = gridSize(first, tiles.length, Math.max(60, room - left - 6));
  const maps = useMemo(
    () => tiles.map((tile) => tile.within(size.height, size.width)),
    [tiles, size.height, size.width],
  );
  const peaks = useMemo(() => tiles.map((tile) => brief(tile.peak())), [tiles]);
  const [focused, setFocused] = useState(0);
  const [reading, setReading] = useState<string | null>(null);

  function onKeyDown(event: KeyboardEvent, number: number) {
    const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -perRow, ArrowDown: perRow };
    const by = { ...moves, Home: -Infinity, End: Infinity }[event.key];
    if (by === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    const buttons = (event.currentTarget as Element).parentElement?.children;
    (buttons?.[clamp(number + by, 0, maps.length - 1)] as HTMLElement | undefined)?.focus();
  }
  const bottom = bottomGutter(first.columns, size.width);
  const labels = tiles.map((tile, number) => `${tile.position} ${peaks[number]}`.length);
  const [beforePosition, beforePeak] = mapWords(noun, Math.max(...labels), size.width);
  // Tokens cannot be counted off from a row of ticks far below.
  const namesEach = first.columns.tokens !== null && size.width >= 110;
  const style = {
    gridTemplateColumns: `repeat(${perRow}, ${size.width}px)`,
    padding: `0 0 ${bottom}px ${left}px`,
    rowGap: namesEach ? `${bottom}px` : undefined,
  };
  const lastRow = namesEach ? 0 : Math.floor((maps.length - 1) / perRow) * perRow;
  return (
    <>
      <fieldset
        class="tm-map-grid"
        style={style}
        aria-label={`A map for each ${noun}`}
        aria-busy={stale}
      >
        {maps.map((tile, number) => (
          <button
            type="button"
            key={tile.position}
            tabIndex={number === Math.min(focused, maps.length - 1) ? 0 : -1}
            aria-label={`Open ${noun} ${tile.position}, largest ${peaks[number]}`}
            onFocus={() => setFocused(number)}
            onKeyDown={(event) => onKeyDown(event, number)}
            onClick={() => onOpen(tile.position)}
          >
            <span class="tm-map-label">
              <b>{`${beforePosition}${tile.position}`}</b>
              <span>{`${beforePeak}${peaks[number]}`}</span>
            </span>
            <Plot
              {...{ tile, colours, size }}
              ticks={{ rows: number % perRow === 0, columns: number >= lastRow }}
              canvas={{
                onPointerMove: (event) =>
                  setReading(tile.describe(tile.cellOf(tile.pointAt(spotOf(event))) ?? 0)),
                onPointerLeave: () => setReading(null),
              }}
            />
          </button>
        ))}
      </fieldset>
      <div class="tm-readout">{reading ?? maps[0]?.caption()}</div>
    </>
  );
}
