import { brief } from "../format";
import type { Colours } from "../heatmap/colours";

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
      <label title="Spread the colours over small values too, so that outliers do not hide them">
        <input
          type="checkbox"
          checked={colours.logarithmic}
          onChange={(event) => onLogarithmic(event.currentTarget.checked)}
        />
        log colours
      </label>
    </>
  );
}
