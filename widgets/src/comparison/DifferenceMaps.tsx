import { useMemo, useState } from "preact/hooks";
import { AxisPickers } from "../components/AxisPickers";
import { HeatCanvas } from "../components/HeatCanvas";
import { Legend } from "../components/Legend";
import { ZoomButtons } from "../components/ZoomButtons";
import { coloursFor } from "../heatmap/colours";
import { around, openingSlice } from "../heatmap/slice";
import type { Tile } from "../heatmap/tile";
import type { Spot } from "../hooks/useDrag";
import { type Tiled, useTile } from "../hooks/useTile";
import type { TileQuery, TileReply } from "../protocol";
import type { Side } from "./protocol";

export type Loader = (side: Side | "difference") => (query: TileQuery) => Promise<TileReply>;

interface Props {
  shape: number[];
  worst: number[];
  loader: Loader;
}

/** Three maps that zoom and hover as one. The two tensors share their colours. */
export function DifferenceMaps({ shape, worst, loader }: Props) {
  const [slice, onChange] = useState(() => openingSlice(shape, worst));
  const [spot, onSpot] = useState<Spot | null>(null);
  const reference = useTile(slice, loader("reference"));
  const candidate = useTile(slice, loader("candidate"));
  const difference = useTile(slice, loader("difference"));
  const shared = useScale(reference.value, candidate.value);
  const own = useScale(difference.value);
  const slicing = { shape, slice, onChange };
  const map = (title: string, fetched: Tiled, { colours, onLogarithmic }: typeof own) => (
    <figure class="tm-heatmap" aria-label={title}>
      <figcaption>{title}</figcaption>
      <div ref={fetched.frame}>
        <HeatCanvas {...slicing} fetched={fetched} colours={colours} spot={spot} onSpot={onSpot} />
      </div>
      <div class="tm-controls">
        {colours && !colours.empty && <Legend colours={colours} onLogarithmic={onLogarithmic} />}
      </div>
    </figure>
  );
  return (
    <>
      <div class="tm-controls">
        <AxisPickers {...slicing} />
        <span>
          largest difference at{" "}
          <button
            type="button"
            class="tm-link"
            onClick={() => onChange(around(slice, shape, worst))}
          >
            [{worst.join(", ")}]
          </button>
        </span>
        <ZoomButtons {...slicing} />
      </div>
      <div class="tm-maps">
        {map("reference", reference, shared)}
        {map("candidate", candidate, shared)}
        {map("candidate − reference", difference, own)}
      </div>
    </>
  );
}

function useScale(...tiles: (Tile | undefined)[]) {
  const [logarithmic, onLogarithmic] = useState<boolean | null>(null);
  const colours = useMemo(() => {
    const values = tiles.flatMap((tile) => (tile ? Array.from(tile.values) : []));
    return values.length ? coloursFor(Float64Array.from(values), logarithmic) : undefined;
  }, [...tiles, logarithmic]);
  return { colours, onLogarithmic };
}
