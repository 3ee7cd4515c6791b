import type { Navigation } from "../hooks/useNavigation";
import type { Opening } from "../protocol";
import { Checkbox } from "./Checkbox";
import { Stepper } from "./Stepper";

interface Props {
  screen: Opening;
  navigation: Navigation;
  /** What the tab in front has no use for. */
  without?: ("stepper" | "folding")[];
}

export function TreeControls({ screen: { steps, unit }, navigation, without = [] }: Props) {
  const { view } = navigation;
  return (
    <>
      <input
        type="search"
        class="tm-filter"
        placeholder="Filter by name"
        title="Filter by name or type"
        aria-label="Filter"
        spellcheck={false}
        value={view.filter}
        onInput={(event) => navigation.setFilter(event.currentTarget.value)}
      />
      {!without.includes("stepper") && steps && steps.first < steps.last && (
        <Stepper label={unit} value={view.step} {...steps} onChange={navigation.toStep} />
      )}
      {!without.includes("folding") && (
        <Checkbox
          label="all layers"
          title="Fold nothing"
          checked={!view.prune}
          onChange={(all) => navigation.setPrune(!all)}
        />
      )}
    </>
  );
}
