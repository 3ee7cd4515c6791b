import { useState } from "preact/hooks";
import type { TileQuery, TileReply } from "../protocol";
import { HeatCanvas } from "./HeatCanvas";
import { Legend } from "./Legend";
import type { Slicing } from "./slice";
import { useColours } from "./useColours";
import type { Spot } from "./useDrag";
import { useTile } from "./useTile";
import { ZoomButtons } from "./ZoomButtons";

interface Props extends Slicing {
  load: (query: TileQuery) => Promise<TileReply>;
}

/** One tensor's map, with its legend. */
export function Heatmap({ load, ...slicing }: Props) {
  const [spot, setSpot] = useState<Spot | null>(null);
  const fetched = useTile(slicing.slice, load);
  const { colours, onLogarithmic } = useColours(fetched.value);
  return (
    <div class="tm-heatmap" ref={fetched.frame}>
      <HeatCanvas {...slicing} fetched={fetched} colours={colours} spot={spot} onSpot={setSpot} />
      <div class="tm-controls">
        <Legend colours={colours} onLogarithmic={onLogarithmic} />
        <ZoomButtons {...slicing} />
      </div>
    </div>
  );
}
