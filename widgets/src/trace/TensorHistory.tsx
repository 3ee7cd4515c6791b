import { CurveChart } from "../components/CurveChart";
import type { Fetched } from "../hooks/useAnswer";
import type { History, Screen } from "../protocol";

interface Props {
  screen: Screen;
  step: number;
  history: Fetched<History>;
  onGoTo: (call: number) => void;
}

/** One tensor of the selected call, in every step that has it. */
export function TensorHistory({ screen: { unit }, step, history, onGoTo }: Props) {
  const { value, stale, problem } = history;
  if (problem) return <p class="tm-history tm-faint">{problem}</p>;
  if (!value?.tensor) return null;
  const { tensor, measure, curve } = value;
  const [first, last] = [curve.points[0]?.step ?? step, curve.points.at(-1)?.step ?? step];
  const name = tensor.role === "grad" ? `gradient of ${tensor.name}` : tensor.name;
  return (
    <section class="tm-history" aria-label="History of the tensor">
      <CurveChart
        title={`${name} across ${unit}s: ${measure}`}
        measure={measure}
        unit={unit}
        curves={[curve]}
        span={[Math.min(first, step), Math.max(last, step)]}
        current={step}
        onPick={(_, call) => call != null && onGoTo(call)}
        stale={stale}
        absence={absenceOf(tensor.role)}
        height={40}
      />
    </section>
  );
}

function absenceOf(role: string): string {
  const isWeight = role === "parameter" || role === "buffer";
  return isWeight ? "Weights are summarized only with --params" : "Its values were not read";
}
