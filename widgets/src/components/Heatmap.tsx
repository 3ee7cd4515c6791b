import { useMemo, useState } from "preact/hooks";
import { coloursFor } from "../heatmap/colours";
import type { Slicing } from "../heatmap/slice";
import type { Spot } from "../hooks/useDrag";
import { useTile } from "../hooks/useTile";
import type { TileQuery, TileReply } from "../protocol";
import { HeatCanvas } from "./HeatCanvas";
import { Legend } from "./Legend";
import { ZoomButtons } from "./ZoomButtons";

interface Props extends Slicing {
  load: (query: TileQuery) => Promise<TileReply>;
}

/** One tensor's map, with its legend. */
export function Heatmap({ load, ...slicing }: Props) {
  const [logarithmic, setLogarithmic] = useState<boolean | null>(null);
  const [spot, setSpot] = useState<Spot | null>(null);
  const fetched = useTile(slicing.slice, load);
  const tile = fetched.value;
  const colours = useMemo(() => tile && coloursFor(tile.values, logarithmic), [tile, logarithmic]);
  return (
    <div class="tm-heatmap" ref={fetched.frame}>
      <HeatCanvas {...slicing} fetched={fetched} colours={colours} spot={spot} onSpot={setSpot} />
      <div class="tm-controls">
        {colours && !colours.empty && <Legend colours={colours} onLogarithmic={setLogarithmic} />}
        <ZoomButtons {...slicing} />
      </div>
    </div>
  );
}
