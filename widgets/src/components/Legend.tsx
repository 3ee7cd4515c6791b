import { brief } from "../format";
import type { Colours } from "../heatmap/colours";
import { Checkbox } from "./Checkbox";

interface Props {
  colours: Colours;
  onLogarithmic: (logarithmic: boolean) => void;
}

export function Legend({ colours, onLogarithmic }: Props) {
  return (
    <>
      <span class="tm-legend">
        {brief(colours.low)}
        <i style={{ background: `linear-gradient(to right, ${colours.ramp.join(", ")})` }} />
        {brief(colours.high)}
      </span>
      <Checkbox
        label="log colours"
        title="Spread the colours over small values too, so that outliers do not hide them"
        checked={colours.logarithmic}
        onChange={onLogarithmic}
      />
    </>
  );
}
