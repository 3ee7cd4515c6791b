import { useLayoutEffect, useState } from "preact/hooks";
import { useMaterialize } from "../hooks/useMaterialize";
import { useNavigation } from "../hooks/useNavigation";
import type { Order, Screen } from "../protocol";
import { CallPanel } from "./CallPanel";
import { Charts } from "./Charts";
import { LayerTree } from "./LayerTree";
import type { Tab } from "./Tabs";
import { TensorPanel } from "./TensorPanel";
import { TensorTable, UNSORTED } from "./TensorTable";
import { Toolbar } from "./Toolbar";
import { Verdict } from "./Verdict";

interface Props {
  screen: Screen;
  /** The `selected` trait, which Python may set. */
  wanted: number | null;
  onSelect: (call: number | null) => void;
}

export function TraceApp({ screen, wanted, onSelect }: Props) {
  const navigation = useNavigation(screen.place);
  const { attempt, materialize, dismiss } = useMaterialize();
  const [tab, setTab] = useState<Tab>("Layers");
  const [order, setOrder] = useState<Order>(UNSORTED);
  const { view, selected } = navigation;
  const listing = { call: null, text: view.filter, ...order };

  useSharedSelection(wanted, selected, onSelect, navigation.reveal);
  const onTab = (next: Tab) => {
    setTab(next);
    if (next === "Layers" && !view.filter) navigation.reveal(selected);
  };
  const goTo = (call: number) => {
    setTab("Layers");
    navigation.reveal(call);
  };

  if (!screen.steps) return <Verdict screen={screen} onGoTo={goTo} />;
  const tables = { shown: attempt?.row.slot, onMaterialize: materialize };
  return (
    <>
      <Verdict screen={screen} onGoTo={goTo} />
      <Charts screen={screen} step={view.step} selected={selected} onGoTo={goTo} />
      <Toolbar screen={screen} navigation={navigation} listing={listing} tab={tab} onTab={onTab} />
      {navigation.problem && (
        <p class="tm-problem" role="alert">
          {navigation.problem}
        </p>
      )}
      {tab === "Layers" ? (
        <div class="tm-panes" role="tabpanel" aria-label={tab}>
          <LayerTree navigation={navigation} />
          {selected === null ? (
            <p class="tm-call tm-empty">Select a call to see its tensors.</p>
          ) : (
            <CallPanel call={selected} {...tables} />
          )}
        </div>
      ) : (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <TensorTable listing={listing} onOrder={setOrder} onGoTo={goTo} {...tables} />
        </div>
      )}
      {attempt && <TensorPanel attempt={attempt} onClose={dismiss} />}
    </>
  );
}

/** Keep the trait and the selection equal, whichever of them changed. */
function useSharedSelection(
  wanted: number | null,
  selected: number | null,
  publish: (call: number | null) => void,
  follow: (call: number | null) => void,
) {
  const [seen] = useState({ wanted: selected, selected });
  useLayoutEffect(() => {
    const before = { ...seen };
    Object.assign(seen, { wanted, selected });
    if (wanted === selected) return;
    if (wanted !== before.wanted) follow(wanted);
    else if (selected !== before.selected) publish(selected);
  });
}
