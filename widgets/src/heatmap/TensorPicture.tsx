import { useState } from "preact/hooks";
import { Link } from "../components/Link";
import { grouped } from "../format";
import type { Distribution, TileQuery, TileReply } from "../protocol";
import { AxisPickers } from "./AxisPickers";
import { Heatmap } from "./Heatmap";
import { Histogram } from "./Histogram";
import { around, openingSlice, type Slice } from "./slice";

interface Props {
  shape: number[];
  distribution: Distribution;
  load: (query: TileQuery) => Promise<TileReply>;
}

/** A heatmap of any two axes, beside the histogram of the whole tensor. */
export function TensorPicture({ shape, distribution, load }: Props) {
  const { nan, inf, firstNan, firstInf } = distribution;
  const [slice, setSlice] = useState<Slice>(() => openingSlice(shape, firstNan ?? firstInf));
  const finder = (name: string, amount: number, first: number[] | null) =>
    first && (
      <div>
        <i class={`tm-key tm-key-${name.toLowerCase()}`} /> {grouped(amount)} {name}, first at{" "}
        <Link
          title={`Zoom to the first ${name}`}
          onClick={() => setSlice(around(slice, shape, first))}
        >
          [{first.join(", ")}]
        </Link>
      </div>
    );
  return (
    <div class="tm-picture">
      <div class="tm-map">
        <AxisPickers shape={shape} slice={slice} onChange={setSlice} />
        <Heatmap shape={shape} slice={slice} onChange={setSlice} load={load} />
      </div>
      <div class="tm-distribution">
        <Histogram distribution={distribution} />
        {finder("NaN", nan, firstNan)}
        {finder("Inf", inf, firstInf)}
      </div>
    </div>
  );
}
