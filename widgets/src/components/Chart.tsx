import { scaleLog } from "d3-scale";
import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { brief, clamp, classes, scientific } from "../format";
import type { Fetched } from "../hooks/useAnswer";
import { useWidth } from "../hooks/useWidth";
import type { Point } from "../protocol";

interface Props {
  title: string;
  /** What a point's height is called. */
  measure: string;
  unit?: string;
  /** Draw each point's std within its bar. */
  withSpread?: boolean;
  points: Fetched<{ points: Point[] }>;
  isCurrent: (point: Point) => boolean;
  onPick: (point: Point) => void;
  /** What stands below a bar, where there is room. By default the name of its call. */
  nameOf?: (point: Point) => string;
  height?: number;
  children?: ComponentChildren;
}

const AXIS = 38;
/** Bars that are at least this far apart have their names below them. */
const NAMED_PITCH = 44;
const NAME_HEIGHT = 13;
const LETTER_WIDTH = 5.6;

/** Bars on a log scale. A click, or the arrow keys and Enter, pick one. */
export function Chart({ title, measure, withSpread, isCurrent, onPick, ...props }: Props) {
  const { height: floor = 48, unit = "step", nameOf = (point: Point) => point.name } = props;
  const points = (!props.points.problem && props.points.value?.points) || [];
  const [ref, width] = useWidth<HTMLDivElement>();
  const [hovered, setHovered] = useState<number | null>(null);
  const pitch = Math.max(width - AXIS, 0) / Math.max(points.length, 1);
  const gap = pitch > 3 ? Math.max(1, Math.round(pitch / 12)) : 0;
  const below = points.length && pitch >= NAMED_PITCH ? NAME_HEIGHT : 0;
  const scale = scaleFor(
    points.flatMap((one) => [one.height, withSpread ? one.std : 0]).map(Number),
    floor,
  );
  const ticks = points.some((point) => Number(point.height) > 0) ? scale.domain() : [];
  const pointed = hovered === null ? undefined : points[hovered];
  const position = hovered ?? Math.max(0, points.findIndex(isCurrent));

  const under = (event: MouseEvent) =>
    Math.floor((event.clientX - (ref.current?.getBoundingClientRect().left ?? 0) - AXIS) / pitch);
  const pick = (point?: Point) => point && onPick(point);
  function onKeyDown(event: KeyboardEvent) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) setHovered(clamp(position + by, 0, points.length - 1));
    else if (event.key === "Enter" && !event.shiftKey) pick(points[position]);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }
  const describe = ({ label, step, nonFinite, height, std }: Point) =>
    `${label} · ${unit} ${step} · ${nonFinite || `${measure} ${brief(height)}`}` +
    (withSpread && std !== null ? ` · std ${brief(std)}` : "");
  const bar = (at: number, top: number, style: string) => (
    <rect class={style} x={AXIS + at * pitch} y={top} width={pitch - gap} height={floor - top} />
  );
  const topOf = (value: number) => (value > 0 ? scale(value) : floor - 1);

  return (
    <figure class="tm-chart">
      <figcaption>
        <span class={classes("tm-caption", pointed && "tm-pointed")}>
          {pointed ? describe(pointed) : title}
          {!pointed && withSpread && (
            <>
              <i class="tm-key" /> and std <i class="tm-key tm-key-inner" /> of each output
            </>
          )}
        </span>
        {props.children}
      </figcaption>
      <div
        class={classes("tm-plot", pitch > 20 && "tm-few", props.points.stale && "tm-stale")}
        style={{ height: `${floor + below}px` }}
        role="slider"
        aria-label={title}
        aria-valuenow={position}
        aria-valuemin={0}
        aria-valuemax={Math.max(0, points.length - 1)}
        aria-valuetext={points[position] && describe(points[position])}
        tabIndex={0}
        ref={ref}
        onMouseMove={(event) => setHovered(under(event))}
        onMouseLeave={() => setHovered(null)}
        onBlur={() => setHovered(null)}
        onClick={(event) => pick(points[under(event)])}
        onKeyDown={onKeyDown}
      >
        {points.length === 0 ? (
          <span class="tm-faint">{props.points.problem ?? `Nothing to draw in this ${unit}.`}</span>
        ) : (
          <svg width={width} height={floor} aria-hidden="true">
            {ticks.map((tick, end) => (
              <text key={tick} x={AXIS - 5} y={end ? 9 : floor - 1}>
                {tick < 1e4 ? brief(tick) : scientific(tick)}
              </text>
            ))}
            {points.map((point, at) => (
              <g
                key={at}
                class={classes(isCurrent(point) && "tm-current", at === hovered && "tm-hovered")}
                data-tone={point.tone}
              >
                {bar(at, 0, "tm-lane")}
                {point.nonFinite
                  ? bar(at, 0, "tm-bar-bad")
                  : bar(at, topOf(Number(point.height)), withSpread ? "tm-bar" : "tm-bar-inner")}
                {withSpread &&
                  !point.nonFinite &&
                  bar(at, topOf(Number(point.std)), "tm-bar-inner")}
              </g>
            ))}
          </svg>
        )}
        {below > 0 && (
          <div class="tm-bar-names" style={{ paddingLeft: `${AXIS - gap / 2}px` }}>
            {points.map((point, at) => (
              <span key={at} style={{ width: `${pitch}px` }} aria-current={isCurrent(point)}>
                {ending(nameOf(point), Math.floor((pitch - 4) / LETTER_WIDTH))}
              </span>
            ))}
          </div>
        )}
      </div>
    </figure>
  );
}

/** As many of a path's last parts as fit in `most` letters. */
function ending(path: string, most: number): string {
  if (path.length <= most) return path;
  const dot = path.indexOf(".", path.length - most - 1);
  return dot < 0 ? `…${path.slice(1 - most)}` : path.slice(dot + 1);
}

/** A log scale between whole decades. */
function scaleFor(values: number[], floor: number) {
  const decades = values.filter((value) => value > 0 && Number.isFinite(value)).map(Math.log10);
  const low = decades.length ? Math.max(Math.floor(Math.min(...decades) - 0.1), -320) : 0;
  const high = Math.min(Math.ceil(Math.max(low + 1, ...decades)), 308);
  return scaleLog([10 ** low, 10 ** high], [floor - 1, 0]).clamp(true);
}
