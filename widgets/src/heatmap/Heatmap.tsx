import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { Checkbox } from "../components/Checkbox";
import { useWidth } from "../hooks/useWidth";
import type { Distribution, Layout } from "../protocol";
import { AwaitedMaps } from "./AwaitedMaps";
import { nounOf } from "./AxisPickers";
import { extentOf } from "./colours";
import { type Cursor, HeatCanvas } from "./HeatCanvas";
import { Legend } from "./Legend";
import { MapGrid } from "./MapGrid";
import { type Slicing, withIndex } from "./slice";
import { TokenRows } from "./TokenRows";
import { useColours, useDark } from "./useColours";
import { type Load, useTiles } from "./useTiles";
import { ZoomButtons } from "./ZoomButtons";

interface Props extends Slicing {
  layout: Layout;
  distribution: Distribution;
  cursor: Cursor;
  load: Load;
}

/** A channel is pointed out on the map if it is so many times larger than the bulk. */
const OUTSTANDING = 8;

/** One tensor's map or grid of maps, with its legend. The colours span the whole tensor. */
export function Heatmap({ layout, distribution, cursor, load, ...slicing }: Props) {
  const { shape, slice, onChange } = slicing;
  const { floor, largest, typical, counts } = distribution;
  const [frame, room] = useWidth<HTMLDivElement>();
  const fetched = useTiles(shape, slice, floor, load);
  const { value: tiles, stale } = fetched;
  const [isLocal, setLocal] = useState(false);
  const extent = useMemo(() => {
    if (!isLocal || !tiles) return counts.some(Boolean) ? distribution : null;
    const planes = tiles.flatMap((tile) => tile.reply.kinds.map((_, n) => tile.values(n)));
    return extentOf(planes, floor);
  }, [isLocal && tiles, distribution]);
  const [dark, theme] = useDark();
  const colouring = useColours(extent, dark);
  const { colours } = colouring;

  // The button that opened a map is gone, so the map takes the focus.
  const isOpening = useRef(false);
  const tile = tiles?.[0];
  const grid = tile?.query.grid;
  useLayoutEffect(() => {
    if (grid || !isOpening.current) return;
    isOpening.current = false;
    frame.current?.querySelector("canvas")?.focus({ preventScroll: true });
    frame.current?.parentElement?.scrollIntoView({ block: "nearest" });
  }, [grid]);
  function open(axis: number, position: number) {
    isOpening.current = true;
    onChange({ ...withIndex(slice, axis, position), grid: null });
  }

  const { channel } = layout;
  const outliers = largest.filter(({ value }) => Math.abs(value) > OUTSTANDING * typical);
  const isAcross = channel !== null && tile?.columns.axis === channel;
  const marks = isAcross ? outliers.map(({ index }) => index[channel] ?? 0) : [];
  return (
    <div class="tm-heatmap" ref={frame}>
      <span {...theme} />
      <AwaitedMaps fetched={fetched}>
        {tiles && grid && room > 0 && (
          <MapGrid
            {...{ tiles, stale, colours, room }}
            noun={nounOf(layout, grid.axis)}
            onOpen={(position) => open(grid.axis, position)}
          />
        )}
        {tile && !grid && room > 0 && (
          <HeatCanvas {...slicing} {...{ tile, stale, colours, room, cursor, marks }} />
        )}
      </AwaitedMaps>
      <div class="tm-controls">
        <Legend {...colouring} isImage={slice.colour !== null} />
        <Checkbox
          label="fit colours"
          title="Span only the values in sight, not those of the whole tensor"
          checked={isLocal}
          onChange={setLocal}
        />
        <ZoomButtons {...slicing} />
      </div>
      {tile && <TokenRows tile={tile} stale={stale} />}
    </div>
  );
}
