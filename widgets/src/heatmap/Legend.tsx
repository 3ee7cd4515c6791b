import { Checkbox } from "../components/Checkbox";
import { brief } from "../format";
import type { Colouring } from "./useColours";

export function Legend({ colours, onLogarithmic }: Colouring) {
  if (!colours || colours.empty) return null;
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
