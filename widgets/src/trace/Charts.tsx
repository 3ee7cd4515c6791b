import { useState } from "preact/hooks";
import { Chart } from "../components/Chart";
import { Checkbox } from "../components/Checkbox";
import { CurveChart } from "../components/CurveChart";
import { Link } from "../components/Link";
import { counted, grouped } from "../format";
import { useAnswer } from "../hooks/useAnswer";
import { passFocusTo } from "../keys";
import type { Curve, Range, Screen } from "../protocol";

interface Props {
  screen: Screen;
  step: number;
  selected: number | null;
  onGoTo: (call: number) => void;
}

interface Stepping {
  onStep: (step: number, call?: number | null) => void;
}

/** One row: the course of a training loop, or else the layers of one step. */
export function Charts({ onStep, ...props }: Props & Stepping) {
  const [byDepth, setByDepth] = useState(false);
  const [span, setSpan] = useState<Range | null>(null);
  const { screen, step } = props;
  function showWhole() {
    passFocusTo(".tm-plot");
    setSpan(null);
  }
  return (
    <>
      {screen.hasCurves && <TrainingCharts {...{ screen, step, onStep, span, setSpan }} />}
      {screen.hasCurves && (
        <div class="tm-below-charts">
          <Checkbox
            label="by depth"
            title={`Also draw the magnitudes and gradients of this ${screen.unit}'s layers`}
            checked={byDepth}
            onChange={setByDepth}
          />
          {span && <Link onClick={showWhole}>Whole run</Link>}
          <span class="tm-totals">{screen.totals}</span>
        </div>
      )}
      {(byDepth || !screen.hasCurves) && <DepthCharts {...props} />}
    </>
  );
}

interface TrainingProps extends Pick<Props, "screen" | "step">, Stepping {
  /** The steps that the user has zoomed in on. */
  span: Range | null;
  setSpan: (span: Range | null) => void;
}

function TrainingCharts({ screen, step, onStep, span, setSpan }: TrainingProps) {
  const { first = 0, last = 0 } = screen.steps ?? {};
  const { value, stale, problem } = useAnswer("updates", { span });
  const shared = {
    unit: screen.unit,
    span: span ?? ([first, last] as Range),
    current: step,
    marks: screen.marks,
    stale,
    onPick: onStep,
    onSpan(wanted: Range | null) {
      const [from, to] = [
        Math.max(wanted?.[0] ?? first, first),
        Math.min(wanted?.[1] ?? last, last),
      ];
      setSpan(from < to && to - from < last - first ? [from, to] : null);
    },
  };
  const absence = (text: string) => problem ?? (value ? text : "");
  return (
    <div class="tm-charts">
      <CurveChart
        title="Loss"
        measure="loss"
        curves={merged(value?.loss ?? [])}
        absence={absence("No update has a known loss")}
        {...shared}
      />
      <CurveChart
        title="Gradient norm"
        measure="norm"
        curves={value?.gradNorm ?? []}
        absence={absence("No update has a gradient")}
        {...shared}
      >
        {Boolean(value?.moreOptimizers) && (
          <span title='to_dataframe(per="iteration") has them all'>
            {counted(value?.moreOptimizers ?? 0, "more optimizer")}
          </span>
        )}
      </CurveChart>
    </div>
  );
}

/** Optimizers that all serve one loss would hide each other's line. */
function merged(curves: Curve[]): Curve[] {
  const figures = curves.map(({ points }) => String(points.map((one) => [one.step, one.value])));
  return new Set(figures).size === 1 ? curves.slice(0, 1) : curves;
}

function DepthCharts({ screen, step, selected, onGoTo }: Props) {
  const [whole, setWhole] = useState(false);
  const { unit, hasCurves, hasGradients } = screen;
  const several = screen.steps?.first !== screen.steps?.last;
  const magnitudes = useAnswer("magnitudes", { step: whole ? null : step });
  return (
    <div class={hasCurves ? "tm-charts" : "tm-charts tm-wide-first"}>
      <Chart
        title="Largest magnitude"
        measure="largest"
        unit={unit}
        withSpread
        points={magnitudes}
        isCurrent={(point) => point.call === selected}
        onPick={(point) => onGoTo(point.call)}
      >
        {several && <Checkbox label={`all ${unit}s`} checked={whole} onChange={setWhole} />}
        {!hasCurves && <span class="tm-totals">{screen.totals}</span>}
      </Chart>
      {hasGradients && <GradientChart {...{ unit, step, selected, onGoTo }} />}
      {hasGradients && several && !hasCurves && (
        <GradientChart across {...{ unit, step, onGoTo }} />
      )}
    </div>
  );
}

interface GradientProps {
  across?: boolean;
  unit: string;
  step: number;
  selected?: number | null;
  onGoTo: (call: number) => void;
}

function GradientChart({ across, unit, step, selected, onGoTo }: GradientProps) {
  return (
    <Chart
      title={across ? `Largest gradient norm by ${unit}` : "Gradient norm by depth"}
      measure="norm"
      unit={unit}
      nameOf={across ? (point) => grouped(point.step) : undefined}
      points={useAnswer("gradients", { step: across ? null : step })}
      isCurrent={(point) => (across ? point.step === step : point.call === selected)}
      onPick={(point) => onGoTo(point.call)}
    />
  );
}
