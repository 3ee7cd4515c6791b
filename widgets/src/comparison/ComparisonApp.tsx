import { useContext } from "preact/hooks";
import { ChannelContext } from "../channel";
import { Actions } from "../components/Actions";
import { LayerTree } from "../components/LayerTree";
import { Pictures } from "../components/Pictures";
import { Problem } from "../components/Problem";
import { Tabs } from "../components/Tabs";
import { TreeControls } from "../components/TreeControls";
import { Verdict } from "../components/Verdict";
import { grouped } from "../format";
import { useAttempt } from "../hooks/useAttempt";
import { useNavigation } from "../hooks/useNavigation";
import { useSharedSelection } from "../hooks/useSharedSelection";
import { LAYERS, useTabs } from "../hooks/useTabs";
import type { AppProps } from "../mount";
import { reporting } from "../trace/download";
import { DifferencePanel, titleOf } from "./DifferencePanel";
import { ErrorChart } from "./ErrorChart";
import { PairPanel } from "./PairPanel";
import { PairRow } from "./PairRow";
import type { Chosen, ComparisonScreen, PairLine } from "./protocol";
import { SensitivityPanel, useSensitivity } from "./SensitivityPanel";
import { UnpairedTable } from "./UnpairedTable";

const SENSITIVITY = "Sensitivity";

export function ComparisonApp({ screen, selection }: AppProps<ComparisonScreen>) {
  const channel = useContext(ChannelContext);
  const navigation = useNavigation(screen.place);
  const { tab, onTab, goTo } = useTabs(navigation);
  const { attempt, start, dismiss } = useAttempt(({ tensors: { row } }: Chosen) =>
    channel.ask("difference", { row }),
  );
  const sensitivity = useSensitivity(tab === SENSITIVITY);
  const unpaired = `Unpaired (${grouped(screen.unpaired)})`;
  useSharedSelection(navigation, selection);

  const { view, selected, problem } = navigation;
  if (!screen.steps) return <Verdict screen={screen} onGoTo={goTo} />;
  return (
    <>
      <Verdict screen={screen} onGoTo={goTo} />
      <ErrorChart screen={screen} step={view.step} selected={selected} onGoTo={goTo} />
      <div class="tm-toolbar">
        <Tabs
          tabs={[LAYERS, ...(screen.hasSensitivity ? [SENSITIVITY] : []), unpaired]}
          tab={tab}
          onTab={onTab}
        />
        {tab === LAYERS && <TreeControls screen={screen} navigation={navigation} />}
        {!screen.report && <Actions actions={[reporting(channel)]} />}
      </div>
      <Problem text={problem} />
      {tab === LAYERS && (
        <div class="tm-panes" role="tabpanel" aria-label={tab}>
          <LayerTree
            navigation={navigation}
            unit={screen.unit}
            draw={(line: PairLine) => <PairRow line={line} />}
          />
          {selected === null ? (
            <p class="tm-call tm-empty">Select a call to see how its tensors compare.</p>
          ) : (
            <PairPanel
              call={selected}
              shown={attempt?.subject.tensors.row}
              pictures={screen.report?.pictures}
              onShow={start}
            />
          )}
        </div>
      )}
      {tab === SENSITIVITY && (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <SensitivityPanel screen={screen} sensitivity={sensitivity} onGoTo={goTo} />
        </div>
      )}
      {tab === unpaired && (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <UnpairedTable unit={screen.unit} onGoTo={goTo} />
        </div>
      )}
      <Pictures
        subjects={screen.report?.pictures}
        nameOf={titleOf}
        isOpen={({ tensors }) => tensors.row === attempt?.subject.tensors.row}
        onOpen={start}
      />
      {attempt && <DifferencePanel attempt={attempt} unit={screen.unit} onClose={dismiss} />}
    </>
  );
}
