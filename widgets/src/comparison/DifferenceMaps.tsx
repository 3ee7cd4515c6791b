import { useState } from "preact/hooks";
import { Link } from "../components/Link";
import { AxisPickers } from "../heatmap/AxisPickers";
import { HeatCanvas } from "../heatmap/HeatCanvas";
import { Legend } from "../heatmap/Legend";
import { around, openingSlice } from "../heatmap/slice";
import { type Colouring, useColours } from "../heatmap/useColours";
import type { Spot } from "../heatmap/useDrag";
import { type Tiled, useTile } from "../heatmap/useTile";
import { ZoomButtons } from "../heatmap/ZoomButtons";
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
  const shared = useColours(reference.value, candidate.value);
  const own = useColours(difference.value);
  const slicing = { shape, slice, onChange };
  const map = (title: string, fetched: Tiled, { colours, onLogarithmic }: Colouring) => (
    <figure class="tm-heatmap" aria-label={title}>
      <figcaption>{title}</figcaption>
      <div ref={fetched.frame}>
        <HeatCanvas {...slicing} fetched={fetched} colours={colours} spot={spot} onSpot={onSpot} />
      </div>
      <div class="tm-controls">
        <Legend colours={colours} onLogarithmic={onLogarithmic} />
      </div>
    </figure>
  );
  return (
    <>
      <div class="tm-controls">
        <AxisPickers {...slicing} />
        <span>
          largest difference at{" "}
          <Link onClick={() => onChange(around(slice, shape, worst))}>[{worst.join(", ")}]</Link>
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
