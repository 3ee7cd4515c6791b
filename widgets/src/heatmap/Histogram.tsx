import { scaleLinear } from "d3-scale";
import { useState } from "preact/hooks";
import { brief, counted, exact } from "../format";
import { useWidth } from "../hooks/useWidth";
import type { Distribution } from "../protocol";

const HEIGHT = 100;
const MARGIN = { left: 30, right: 14, top: 6, bottom: 18 };

/** Counts are on a log scale, so that a single outlier shows. */
export function Histogram({ distribution }: { distribution: Distribution }) {
  const { low, high, counts, oneValueEach, masked } = distribution;
  const [hovered, setHovered] = useState<number | null>(null);
  const [frame, room] = useWidth<HTMLElement>();
  const most = Math.max(...counts);
  if (most === 0) return <p class="tm-faint">No value is finite{masked > 0 && " and unmasked"}.</p>;
  const width = Math.max(0, room - MARGIN.left - MARGIN.right);
  const pitch = width / counts.length;
  const edge = (bin: number) => low * (1 - bin / counts.length) + high * (bin / counts.length);
  const range = (bin: number) =>
    oneValueEach
      ? `equal to ${exact(low + bin)}`
      : `from ${brief(edge(bin))} to ${brief(edge(bin + 1))}`;
  const heightOf = (count: number) => (HEIGHT * Math.log1p(count)) / Math.log1p(most);
  return (
    <figure class="tm-histogram" ref={frame}>
      <figcaption class={hovered === null ? "tm-caption" : "tm-caption tm-pointed"}>
        {hovered === null
          ? `All finite${masked ? ", unmasked" : ""} values, log count`
          : `${counted(counts[hovered] ?? 0, "value")} ${range(hovered)}`}
      </figcaption>
      <svg
        height={MARGIN.top + HEIGHT + MARGIN.bottom}
        role="img"
        aria-label={`Histogram from ${brief(low)} to ${brief(high)}`}
        onPointerLeave={() => setHovered(null)}
      >
        <g transform={`translate(${MARGIN.left} ${MARGIN.top})`}>
          {countTicks(most).map((count) => (
            <g
              key={count}
              class="tm-count-tick"
              transform={`translate(0 ${HEIGHT - heightOf(count)})`}
            >
              <line x1={-3} x2={width} />
              <text x={-5} y={3}>
                {count < 1e4 ? count : `1e${Math.round(Math.log10(count))}`}
              </text>
            </g>
          ))}
          {counts.map((count, bin) => {
            const place = { x: bin * pitch, width: 0.88 * pitch };
            return (
              <g
                key={edge(bin)}
                class={bin === hovered ? "tm-hovered" : ""}
                onPointerEnter={() => setHovered(bin)}
              >
                <rect class="tm-lane" {...place} height={HEIGHT} />
                <rect
                  class="tm-bar-inner"
                  {...place}
                  y={HEIGHT - heightOf(count)}
                  height={heightOf(count)}
                />
              </g>
            );
          })}
          <line x2={width} y1={HEIGHT} y2={HEIGHT} />
          {valueTicks(distribution, width).map(({ text, share }) => (
            <g
              key={share}
              class="tm-value-tick"
              transform={`translate(${share * width} ${HEIGHT})`}
            >
              <line y2={3} />
              <text y={14}>{text}</text>
            </g>
          ))}
        </g>
      </svg>
    </figure>
  );
}

/** At most four powers of ten. */
function countTicks(most: number): number[] {
  const powers = Math.floor(Math.log10(most)) + 1;
  const stride = Math.ceil(powers / 4);
  return Array.from({ length: Math.ceil(powers / stride) }, (_, n) => 10 ** (n * stride));
}

function valueTicks({ low, high, counts, oneValueEach }: Distribution, width: number) {
  if (low === high) return [{ text: brief(low), share: 0.5 }];
  const margin = oneValueEach ? 0.5 : 0;
  const scale = scaleLinear([low - margin, high + margin], [0, 1]);
  const round = scale
    .ticks(Math.min(width / 60, counts.length))
    .filter((tick) => !oneValueEach || Number.isInteger(tick));
  // Three digits cannot tell the ticks of a narrow range apart.
  const isClear = new Set(round.map(brief)).size === round.length;
  const texts = isClear && round.every((tick) => Number(brief(tick)) === tick) ? brief : String;
  if (round.length > 1) return round.map((tick) => ({ text: texts(tick), share: scale(tick) }));
  return [low, high].map((end, share) => ({ text: brief(end), share }));
}
