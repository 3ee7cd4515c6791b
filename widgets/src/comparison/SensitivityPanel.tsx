import { useContext, useEffect, useState } from "preact/hooks";
import { words } from "../cells";
import { ChannelContext } from "../channel";
import { PathLink } from "../components/Link";
import { Problem } from "../components/Problem";
import { Activity } from "../components/Shell";
import { type Column, Table } from "../components/Table";
import { brief, classes, counted, grouped } from "../format";
import { useAttempt } from "../hooks/useAttempt";
import { useScroller } from "../hooks/useScroller";
import type { Opening, Order } from "../protocol";
import type { LayerHarm } from "./protocol";

const BY_EFFECT = { sort: "output_effect", descending: true };

type Measure = "output_effect" | "added_error";

/** Lives outside the tab, so that a measurement goes on while another tab is in front. */
export function useSensitivity(isInFront: boolean) {
  const channel = useContext(ChannelContext);
  const [counts, setCounts] = useState<[number, number] | null>(null);
  const { attempt, start } = useAttempt((measure: boolean) => {
    setCounts(null);
    return channel.follow("sensitivity", { measure }, (done, total) => setCounts([done, total]));
  });
  const isRunning = Boolean(attempt?.subject && !attempt.result && !attempt.problem);
  // A cell may have called sensitivity() since the widget was drawn.
  useEffect(() => {
    if (isInFront && !attempt?.subject) start(false);
  }, [isInFront]);
  return { attempt, counts, isRunning, measure: () => start(true) };
}

interface Props {
  screen: Opening;
  sensitivity: ReturnType<typeof useSensitivity>;
  onGoTo: (call: number) => void;
}

export function SensitivityPanel({ screen, sensitivity, onGoTo }: Props) {
  const { attempt, counts, isRunning, measure } = sensitivity;
  const { step = null, rows = [] } = attempt?.result ?? {};
  if (step !== null) {
    const when = screen.steps?.first === screen.steps?.last ? "" : ` in ${screen.unit} ${step}`;
    return <Ranking layers={rows} when={when} onGoTo={onGoTo} />;
  }
  return (
    <div class="tm-measure">
      <p>
        Which layers do the harm? This runs the reference once for each layer that differs, with
        only that layer's result taken from the candidate.
      </p>
      {isRunning ? (
        <>
          <progress
            aria-label="Layers swapped"
            {...(counts && { max: counts[1], value: counts[0] })}
          />
          <p class="tm-faint" role="status">
            <Activity
              text={
                counts
                  ? `${grouped(counts[0])} of ${counted(counts[1], "layer")}. Interrupt the kernel to stop.`
                  : "Running both models…"
              }
            />
          </p>
        </>
      ) : (
        <button type="button" onClick={measure}>
          Rank the layers
        </button>
      )}
      <Problem text={attempt?.problem} />
    </div>
  );
}

interface RankingProps {
  layers: LayerHarm[];
  when: string;
  onGoTo: (call: number) => void;
}

/** A bar chart with one line for each layer. The scales are linear, so the worst stand out. */
function Ranking({ layers, when, onGoTo }: RankingProps) {
  const scroller = useScroller({ header: true });
  const [order, setOrder] = useState<Order>(BY_EFFECT);
  const sorted = order.sort ? [...layers].sort(comparing(order.sort, order.descending)) : layers;
  const columns: Column<LayerHarm>[] = [
    {
      name: "path",
      heading: "layer",
      sticky: true,
      title: (layer) => layer.name,
      content: ({ name, call }) => <PathLink path={name} onClick={() => onGoTo(call)} />,
    },
    words("type"),
    bars(layers, "output_effect", "output effect"),
    bars(layers, "added_error", "added error"),
  ];
  const failed = layers.filter((layer) => layer.problem);
  const failures = failed[0]
    ? ` ${counted(failed.length, "layer")} could not be swapped. For ${failed[0].name}: ${failed[0].problem}.`
    : "";
  return (
    <Table
      label="Sensitivity"
      query={JSON.stringify(order)}
      rows={{ total: sorted.length, at: (position) => sorted[position], ready: true, stale: false }}
      scroller={scroller}
      columns={columns}
      sorting={{ order, onOrder: (next) => setOrder(next.sort ? next : BY_EFFECT) }}
      footer={`Relative L2 errors of ${counted(layers.length, "layer")}${when}, each swapped in alone: in the model's output, and in its own.${failures}`}
    />
  );
}

function bars(layers: LayerHarm[], name: Measure, heading: string): Column<LayerHarm> {
  const finite = layers.map((layer) => Number(layer[name])).filter(Number.isFinite);
  const largest = finite.reduce((most, value) => Math.max(most, value), 0) || 1;
  return {
    name,
    heading,
    numeric: true,
    title: (layer) => layer.problem,
    content: (layer) => (
      <span class={classes("tm-harm", layer[name] === "Infinity" && "tm-bad")}>
        {brief(layer[name]) || "–"}
        <i style={{ width: `${Math.min(Number(layer[name]) / largest, 1) * 100}%` }} />
      </span>
    ),
  };
}

function comparing(column: string, descending: boolean) {
  const sign = descending ? -1 : 1;
  const text = (layer: LayerHarm) => (column === "path" ? layer.name : layer.type);
  return (left: LayerHarm, right: LayerHarm) =>
    column === "path" || column === "type"
      ? sign * text(left).localeCompare(text(right), "en", { numeric: true })
      : sign * (Number(left[column as Measure] ?? -1) - Number(right[column as Measure] ?? -1)) ||
        0;
}
