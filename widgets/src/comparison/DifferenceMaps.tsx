import { useMemo, useState } from "preact/hooks";
import { Link } from "../components/Link";
import { AwaitedMaps } from "../heatmap/AwaitedMaps";
import { AxisPickers } from "../heatmap/AxisPickers";
import { extentOf } from "../heatmap/colours";
import { leftGutter } from "../heatmap/geometry";
import { HeatCanvas, useCursor } from "../heatmap/HeatCanvas";
import { Legend } from "../heatmap/Legend";
import { around, openingSlice, pointOf } from "../heatmap/slice";
import { type Colouring, useColours, useDark } from "../heatmap/useColours";
import { type Load, useTiles } from "../heatmap/useTiles";
import { ZoomButtons } from "../heatmap/ZoomButtons";
import { useWidth } from "../hooks/useWidth";
import type { Layout } from "../protocol";
import type { Difference } from "./protocol";

interface Props extends Difference {
  layout: Layout;
  worst: number[];
  load: Load;
}

/** The planes of the kernel's reply. */
const [DIFFERENCE, REFERENCE, CANDIDATE] = [0, 1, 2];
const GAP = 12;

/** Three maps of the same elements, which zoom and hover as one. The two tensors share colours. */
export function DifferenceMaps({ reference, candidate, layout, worst, load }: Props) {
  const { shape } = reference;
  const [slice, onChange] = useState(() =>
    openingSlice(shape, { ...layout, grid: null, coloured: false }, worst),
  );
  const cursor = useCursor();
  const [frame, width] = useWidth<HTMLDivElement>();
  const floors = [reference, candidate].flatMap(({ histogram }) => histogram?.floor ?? []);
  const floor = floors.sort((a, b) => Number(a) - Number(b)).at(-1) ?? null;
  const fetched = useTiles(shape, slice, floor, load);
  const tile = fetched.value?.[0];
  const [both, own] = useMemo(() => {
    const planes = (...numbers: number[]) => numbers.flatMap((plane) => tile?.values(plane) ?? []);
    return [extentOf(planes(REFERENCE, CANDIDATE), floor), extentOf(planes(DIFFERENCE), null)];
  }, [tile]);
  const [dark, theme] = useDark();
  const [shared, apart] = [useColours(both, dark), useColours(own, dark)];
  const slicing = { shape, slice, onChange };
  const gutter = tile ? leftGutter(tile.rows) : 0;
  const room = Math.floor((width - 2 * GAP - gutter) / 3);
  const map = (title: string, plane: number, colouring: Colouring) => (
    <figure class="tm-heatmap" aria-label={title}>
      <figcaption>{title}</figcaption>
      {tile && room > 0 && (
        <HeatCanvas
          {...slicing}
          {...{ tile, plane, cursor }}
          room={plane === REFERENCE ? gutter + room : room}
          sharesRows={plane !== REFERENCE}
          stale={fetched.stale}
          colours={colouring.colours}
        />
      )}
      <div class="tm-controls">
        <Legend {...colouring} />
      </div>
    </figure>
  );
  function toWorst() {
    cursor.onPin(pointOf(slice, worst));
    onChange(around(slice, shape, worst));
  }
  return (
    <div class="tm-map" ref={frame}>
      <span {...theme} />
      <div class="tm-controls">
        <AxisPickers {...slicing} layout={layout} isPlain />
        <span>
          largest difference at <Link onClick={toWorst}>[{worst.join(", ")}]</Link>
        </span>
        {floor !== null && (
          <span>
            <i class="tm-key tm-key-masked" /> masked
          </span>
        )}
        <ZoomButtons {...slicing} />
      </div>
      <AwaitedMaps fetched={fetched}>
        <div class="tm-maps" style={{ "--tm-first": `${gutter + room}px` }}>
          {map("reference", REFERENCE, shared)}
          {map("candidate", CANDIDATE, shared)}
          {map("candidate − reference", DIFFERENCE, apart)}
        </div>
      </AwaitedMaps>
    </div>
  );
}
