import { useState } from "preact/hooks";
import { Chart } from "../components/Chart";
import { Checkbox } from "../components/Checkbox";
import { useAnswer } from "../hooks/useAnswer";
import type { Opening } from "../protocol";

interface Props {
  screen: Opening;
  step: number;
  selected: number | null;
  onGoTo: (call: number) => void;
}

export function ErrorChart({ screen: { steps, totals, unit }, step, selected, onGoTo }: Props) {
  const [whole, setWhole] = useState(false);
  return (
    <div class="tm-charts">
      <Chart
        title="Relative error by depth"
        measure="error"
        unit={unit}
        height={72}
        points={useAnswer("errors", { step: whole ? null : step })}
        isCurrent={(point) => point.call === selected}
        onPick={(point) => onGoTo(point.call)}
      >
        {steps?.first !== steps?.last && (
          <Checkbox label={`all ${unit}s`} checked={whole} onChange={setWhole} />
        )}
        <span class="tm-totals">{totals}</span>
      </Chart>
    </div>
  );
}
