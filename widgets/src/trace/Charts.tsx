import { useState } from "preact/hooks";
import { Chart } from "../components/Chart";
import { Checkbox } from "../components/Checkbox";
import { useAnswer } from "../hooks/useAnswer";
import type { Screen } from "../protocol";

interface Props {
  screen: Screen;
  step: number;
  selected: number | null;
  onGoTo: (call: number) => void;
}

export function Charts({ screen, step, selected, onGoTo }: Props) {
  const [whole, setWhole] = useState(false);
  const several = screen.steps?.first !== screen.steps?.last;
  const magnitudes = useAnswer("magnitudes", { step: whole ? null : step });
  return (
    <div class="tm-charts">
      <Chart
        title="Largest magnitude"
        measure="largest"
        withSpread
        points={magnitudes}
        isCurrent={(point) => point.call === selected}
        onPick={(point) => onGoTo(point.call)}
      >
        {several && <Checkbox label="all steps" checked={whole} onChange={setWhole} />}
        <span class="tm-totals">{screen.totals}</span>
      </Chart>
      {screen.hasGradients && <GradientChart step={step} selected={selected} onGoTo={onGoTo} />}
      {screen.hasGradients && several && <GradientChart across step={step} onGoTo={onGoTo} />}
    </div>
  );
}

interface GradientProps {
  across?: boolean;
  step: number;
  selected?: number | null;
  onGoTo: (call: number) => void;
}

function GradientChart({ across, step, selected, onGoTo }: GradientProps) {
  return (
    <Chart
      title={across ? "Largest gradient norm by step" : "Gradient norm by depth"}
      measure="norm"
      points={useAnswer("gradients", { step: across ? null : step })}
      isCurrent={(point) => (across ? point.step === step : point.call === selected)}
      onPick={(point) => onGoTo(point.call)}
    />
  );
}
