import { useState } from "preact/hooks";
import { brief, counted, exact } from "../format";
import type { Distribution } from "../protocol";

const WIDTH = 240;
const HEIGHT = 110;

/** Counts are on a log scale, so that a single outlier shows. */
export function Histogram({ distribution }: { distribution: Distribution }) {
  const { low, high, counts, oneValueEach } = distribution;
  const [hovered, setHovered] = useState<number | null>(null);
  const most = Math.max(...counts);
  if (most === 0) return <p class="tm-faint">No value is finite.</p>;
  const pitch = WIDTH / counts.length;
  const edge = (bin: number) => low * (1 - bin / counts.length) + high * (bin / counts.length);
  const range = (bin: number) =>
    oneValueEach
      ? `equal to ${exact(low + bin)}`
      : `from ${brief(edge(bin))} to ${brief(edge(bin + 1))}`;
  return (
    <figure class="tm-histogram">
      <figcaption class={hovered === null ? "tm-caption" : "tm-caption tm-pointed"}>
        {hovered === null
          ? "All finite values, log count"
          : `${counted(counts[hovered] ?? 0, "value")} ${range(hovered)}`}
      </figcaption>
      <svg
        viewBox={`0 0 ${WIDTH} ${HEIGHT}`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`Histogram from ${brief(low)} to ${brief(high)}`}
        onPointerLeave={() => setHovered(null)}
      >
        {counts.map((count, bin) => {
          const height = (HEIGHT * Math.log1p(count)) / Math.log1p(most);
          const place = { x: bin * pitch, width: pitch - 0.6 };
          return (
            <g
              key={place.x}
              class={bin === hovered ? "tm-hovered" : ""}
              onPointerEnter={() => setHovered(bin)}
            >
              <rect class="tm-lane" {...place} height={HEIGHT} />
              <rect class="tm-bar-inner" {...place} y={HEIGHT - height} height={height} />
            </g>
          );
        })}
      </svg>
      <div class="tm-ends">
        <span>{brief(low)}</span>
        <span>{brief(high)}</span>
      </div>
    </figure>
  );
}
