import { useContext, useState } from "preact/hooks";
import { ChannelContext } from "../channel";
import { type Action, Actions } from "../components/Actions";
import { LayerTree } from "../components/LayerTree";
import { Link } from "../components/Link";
import { Pictures } from "../components/Pictures";
import { Problem } from "../components/Problem";
import { Activity } from "../components/Shell";
import { UNSORTED } from "../components/Table";
import { Tabs } from "../components/Tabs";
import { TreeControls } from "../components/TreeControls";
import { Verdict } from "../components/Verdict";
import { classes, grouped } from "../format";
import { useAttempt } from "../hooks/useAttempt";
import { useNavigation } from "../hooks/useNavigation";
import { type Selection, useSharedSelection } from "../hooks/useSharedSelection";
import { LAYERS, useTabs } from "../hooks/useTabs";
import { passFocusTo } from "../keys";
import type {
  CallDetails,
  CallLine,
  FoldLine,
  Order,
  Screen,
  Subject,
  TensorRow,
  View,
} from "../protocol";
import { AcrossPanel } from "./AcrossPanel";
import { CallPanel, useCallChoices } from "./CallPanel";
import { CallRow } from "./CallRow";
import { Charts } from "./Charts";
import { ChecksMenu, ChecksPanel, useChecks } from "./Checks";
import { CostPanel } from "./CostPanel";
import { Exports } from "./Exports";
import { FoldRow } from "./FoldRow";
import { ParameterPanel } from "./ParameterPanel";
import { PatchPanel } from "./PatchPanel";
import { ProgramPanel } from "./ProgramPanel";
import { SaveForm } from "./SaveForm";
import { StepTokens } from "./StepTokens";
import { TensorPanel } from "./TensorPanel";
import { TensorTable } from "./TensorTable";

interface Props {
  screen: Screen;
  selection?: Selection;
  onZoom?: (call: number) => Promise<void>;
  /** Left up to date, for the view that takes this one's place. */
  whereabouts?: Whereabouts;
  onRank?: (rank: number, call: number) => void;
}

export interface Whereabouts {
  view: View;
  selected: number | null;
  tab: string;
}

const TENSORS = "All tensors";
const PARAMETERS = "Parameters";
const COST = "Cost";
const ACROSS = "Across ranks";

export function TraceView({ screen, selection, onZoom, whereabouts, onRank }: Props) {
  const channel = useContext(ChannelContext);
  const navigation = useNavigation(screen.place);
  const tabs = [
    LAYERS,
    screen.ranks && ACROSS,
    TENSORS,
    screen.hasParameters && PARAMETERS,
    screen.replays && COST,
  ].filter((name) => typeof name === "string");
  const hasCalls = screen.place.nearest?.length !== 0;
  const wanted = whereabouts?.tab ?? (hasCalls ? LAYERS : PARAMETERS);
  const { tab, onTab, goTo } = useTabs(navigation, tabs.includes(wanted) ? wanted : LAYERS);
  const tensor = useAttempt(({ slot }: Subject) => channel.ask("materialize", { slot }));
  const program = useAttempt(({ call }: CallDetails) => channel.ask("program", { call }));
  const patch = useAttempt(({ call }: CallDetails) => channel.ask("patchable", { call }));
  const checks = useChecks();
  const callChoices = useCallChoices();
  const [order, setOrder] = useState<Order>(UNSORTED);
  const [costing, setCosting] = useState({ ...UNSORTED, round: 0 });
  const [saving, setSaving] = useState(false);
  useSharedSelection(navigation, selection);

  const { view, selected, nearest } = navigation;
  if (whereabouts) Object.assign(whereabouts, { view, selected, tab });
  const show = (call: number, rank?: number) =>
    rank === undefined || rank === screen.scope.rank ? goTo(call) : onRank?.(rank, call);
  const { replays, hasOperators, findings } = screen;
  const zooming = (call: number) =>
    onZoom && replays && !hasOperators ? [findOperator(() => onZoom(call))] : [];
  const writing = (details: CallDetails): Action => ({
    label: "Program",
    title: "Run this call again, and show it as straight-line Python",
    run: () => program.start(details).then(() => null),
  });
  const patching = (details: CallDetails): Action => ({
    label: "Patch",
    title: "Zero or replace one of its tensors, and see what that does to the later layers",
    run: () => patch.start(details).then(() => null),
  });
  const blamed = screen.leads && findings[0]?.forward ? findings[0].call : null;
  const verdict = (
    <Verdict screen={screen} onGoTo={show}>
      {blamed !== null && (
        <div class="tm-primary">
          <Actions actions={zooming(blamed)} />
        </div>
      )}
    </Verdict>
  );
  if (!screen.steps) return verdict;

  const hasSteps = screen.steps.first !== screen.steps.last;
  const listing = { call: null, text: view.filter, ...order };
  const costs = { ...costing, step: view.step, text: view.filter, prune: view.prune };
  const tables = { shown: tensor.attempt?.subject.slot, screen, onMaterialize: tensor.start };
  function toStep(step: number, call?: number | null) {
    if (call != null && tab !== PARAMETERS) return goTo(call);
    if (tab === TENSORS) onTab(LAYERS);
    navigation.toStep(() => step);
  }
  function toNearest(step: number) {
    passFocusTo(".tm-toolbar .tm-stepper input");
    toStep(step);
  }
  return (
    <>
      {verdict}
      <Charts screen={screen} step={view.step} selected={selected} onGoTo={goTo} onStep={toStep} />
      <div class="tm-toolbar">
        <Tabs tabs={tabs} tab={tab} onTab={onTab} />
        <TreeControls
          screen={screen}
          navigation={navigation}
          without={tab === TENSORS ? ["stepper", "folding"] : tab === PARAMETERS ? ["folding"] : []}
        />
        <div class="tm-toolbar-end">
          <Exports
            listing={tab === PARAMETERS ? null : tab === COST ? costs : listing}
            onSave={() => setSaving(!saving)}
          />
          {replays && <ChecksMenu call={hasSteps ? selected : null} onRun={checks.start} />}
        </div>
      </div>
      {screen.generates && tab === LAYERS && <StepTokens step={view.step} onStep={toStep} />}
      {saving && <SaveForm onClose={() => setSaving(false)} />}
      <Problem text={navigation.problem} />
      {tab === TENSORS ? (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <TensorTable listing={listing} onOrder={setOrder} onGoTo={goTo} {...tables} />
        </div>
      ) : tab === PARAMETERS ? (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <ParameterPanel screen={screen} view={view} onStep={toStep} />
        </div>
      ) : nearest ? (
        <div class="tm-all tm-gap" role="tabpanel" aria-label={tab}>
          <p>
            No call of {screen.unit} {grouped(view.step)}{" "}
            {screen.report?.isWhole === false ? "is in this report" : "was kept"}.
          </p>
          {nearest.length > 0 && (
            <p>
              Nearest:
              {nearest.map((step) => (
                <Link key={step} onClick={() => toNearest(step)}>
                  {screen.unit} {grouped(step)}
                </Link>
              ))}
            </p>
          )}
        </div>
      ) : tab === COST ? (
        <div class="tm-all" role="tabpanel" aria-label={tab}>
          <CostPanel
            listing={costs}
            onChange={(change) => setCosting({ ...costing, ...change })}
            onGoTo={goTo}
          />
        </div>
      ) : (
        <div
          class={classes("tm-panes", hasSteps && "tm-with-history")}
          role="tabpanel"
          aria-label={tab}
        >
          <LayerTree navigation={navigation} unit={screen.unit} draw={drawLine} />
          {selected === null ? (
            <p class="tm-call tm-empty">Select a call to see its tensors.</p>
          ) : tab === ACROSS ? (
            <AcrossPanel key={selected} call={selected} rank={screen.scope.rank} onGoTo={show} />
          ) : (
            <CallPanel
              call={selected}
              choices={callChoices}
              onGoTo={goTo}
              actionsFor={(call) =>
                replays ? [...zooming(call.call), patching(call), writing(call)] : []
              }
              {...tables}
            />
          )}
        </div>
      )}
      <ChecksPanel checks={checks} onGoTo={goTo} />
      {patch.attempt && (
        <PatchPanel
          key={patch.attempt.subject.call}
          attempt={patch.attempt}
          onGoTo={goTo}
          onClose={patch.dismiss}
        />
      )}
      <Pictures
        subjects={screen.report?.pictures}
        nameOf={(row) => pictureName(row, screen)}
        isOpen={({ slot }) => slot === tables.shown}
        onOpen={tensor.start}
      />
      {program.attempt && <ProgramPanel attempt={program.attempt} onClose={program.dismiss} />}
      {tensor.attempt && (
        <TensorPanel attempt={tensor.attempt} screen={screen} onClose={tensor.dismiss} />
      )}
    </>
  );
}

function pictureName({ path, role, name, step }: TensorRow, { report, unit }: Screen): string {
  const spansSteps = report?.pictures.some((other) => other.step !== step);
  const tensor = role === name ? name : `${role} ${name}`;
  return `${path} · ${tensor}${spansSteps ? ` · ${unit} ${grouped(step)}` : ""}`;
}

function drawLine(line: CallLine | FoldLine) {
  return line.kind === "fold" ? <FoldRow line={line} /> : <CallRow line={line} />;
}

function findOperator(zoom: () => Promise<void>): Action {
  return {
    label: "Find the operator",
    title: "Run this call again with its operators recorded",
    async run(tell) {
      tell(<Activity text="Running it again…" />);
      await zoom();
      return null;
    },
  };
}
