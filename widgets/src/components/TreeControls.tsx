import type { Navigation } from "../hooks/useNavigation";
import type { Opening } from "../protocol";
import { Checkbox } from "./Checkbox";
import { Stepper } from "./Stepper";

interface Props {
  screen: Opening;
  navigation: Navigation;
  /** Leave out what only a tree has use for. */
  onlyFilter?: boolean;
}

export function TreeControls({ screen: { steps }, navigation, onlyFilter }: Props) {
  const { view } = navigation;
  return (
    <>
      <input
        type="search"
        class="tm-filter"
        placeholder="Filter by name or type"
        aria-label="Filter"
        spellcheck={false}
        value={view.filter}
        onInput={(event) => navigation.setFilter(event.currentTarget.value)}
      />
      {!onlyFilter && steps && steps.first < steps.last && (
        <Stepper label="step" value={view.step} {...steps} onChange={navigation.toStep} />
      )}
      {!onlyFilter && (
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
