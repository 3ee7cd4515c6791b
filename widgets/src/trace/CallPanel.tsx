import { useContext, useState } from "preact/hooks";
import { ChannelContext, keyOf } from "../channel";
import { type Action, Actions } from "../components/Actions";
import { UNSORTED } from "../components/Table";
import { classes } from "../format";
import { useAnswer, useLatest } from "../hooks/useAnswer";
import type { CallDetails, History, Screen, Slot, Subject, TensorName } from "../protocol";
import { CacheTable } from "./CacheTable";
import { Source } from "./Source";
import { TensorHistory } from "./TensorHistory";
import { TensorTable } from "./TensorTable";

/** What the user has chosen in the panel. It outlasts the panel, which other tabs replace. */
export function useCallChoices() {
  const [order, setOrder] = useState(UNSORTED);
  // By name, so that the choice holds from step to step and from layer to layer.
  const [tensor, setTensor] = useState<TensorName | null>(null);
  // It stays on, so that stepping through a generation shows the cache grow.
  const [wantsCache, setWantsCache] = useState(false);
  return { order, setOrder, tensor, setTensor, wantsCache, setWantsCache };
}

interface Props {
  call: number;
  choices: ReturnType<typeof useCallChoices>;
  shown?: Slot;
  screen: Screen;
  onGoTo: (call: number) => void;
  actionsFor: (call: CallDetails) => Action[];
  onMaterialize: (row: Subject) => unknown;
}

/** The selected call: where it was made, what it was given, and its tensors. */
export function CallPanel({ call, choices, actionsFor, onGoTo, ...tables }: Props) {
  const { value: details, stale, problem } = useAnswer("call", { call });
  const { order, setOrder, tensor, setTensor, wantsCache, setWantsCache } = choices;
  const { screen } = tables;
  const history = useHistory(screen, call, tensor);
  if (problem) return <p class="tm-call tm-problem">{problem}</p>;
  const showsCache = wantsCache && screen.replays && details?.hasCache;
  const attention = ({ call, name, step }: CallDetails): Action => ({
    label: "Attention",
    title: "Run its step again, and show its attention weights",
    async run() {
      await tables.onMaterialize({ slot: [call, null], path: name, name: "attention", step });
      return null;
    },
  });
  const cache: Action = {
    label: "Cache",
    title: "Run its step again, and list the tensors inside its stateful arguments",
    pressed: wantsCache,
    run: async () => void setWantsCache(!wantsCache),
  };
  const actions = (details: CallDetails) => [
    ...(screen.replays && details.attends ? [attention(details)] : []),
    ...(screen.replays && details.hasCache ? [cache] : []),
    ...actionsFor(details),
  ];
  return (
    <section class="tm-call" aria-label="Selected call">
      {details && (
        <div class={classes("tm-call-head", stale && "tm-stale")}>
          <div class="tm-title">
            <strong>{details.name}</strong>
            <span class="tm-faint" title={details.qualifiedName}>
              {details.kind === "module" ? details.type : details.qualifiedName}
            </span>
            {details.training && <span class="tm-badge">training</span>}
            <Actions key={details.call} actions={actions(details)} />
          </div>
          {details.source && <Source call={details.call} frame={details.source} />}
          {details.error && <div class="tm-error">{details.error}</div>}
          {remarksOn(details).map((remark) => (
            <div class="tm-faint" key={remark}>
              {remark}
            </div>
          ))}
        </div>
      )}
      {showsCache ? (
        <CacheTable call={details.call} {...tables} />
      ) : (
        <TensorTable
          listing={{ call, text: "", ...order }}
          onOrder={setOrder}
          onGoTo={onGoTo}
          charted={history.value?.tensor?.slot}
          onChart={
            history.value?.tensor ? ({ role, name }) => setTensor({ role, name }) : undefined
          }
          {...tables}
        />
      )}
      {details && !showsCache && (
        <dl class={classes("tm-facts", stale && "tm-stale")}>
          <Pairs label="arguments" pairs={details.arguments} />
          <Pairs
            label="settings"
            pairs={details.settings}
            remark="(as they were at its first call in the trace)"
          />
        </dl>
      )}
      {details && !showsCache && (
        <TensorHistory {...{ screen, history, onGoTo }} step={details.step} />
      )}
    </section>
  );
}

/** A trace of one step has no history, and is not asked for one. */
function useHistory({ steps }: Screen, call: number, tensor: TensorName | null) {
  const channel = useContext(ChannelContext);
  const given = { call, tensor };
  return useLatest<History>(
    keyOf("history", given),
    () => channel.fetch("history", given),
    steps?.first === steps?.last ? { tensor: null } : channel.recall("history", given),
  );
}

interface PairsProps {
  label: string;
  pairs: [string, string][];
  remark?: string;
}

function Pairs({ label, pairs, remark }: PairsProps) {
  if (!pairs.length) return null;
  return (
    <>
      <dt>{label}</dt>
      <dd>
        {pairs.map(([name, text]) => (
          <code key={name}>
            <span class="tm-faint">{name}=</span>
            {text}
          </code>
        ))}
        {remark && <span class="tm-faint">{remark}</span>}
      </dd>
    </>
  );
}

function remarksOn({ opaque, inferred }: CallDetails): string[] {
  return [
    opaque && "It is fused or scripted, so what ran inside could not be seen.",
    inferred && "Its forward() was called directly, so its own inputs and outputs were not seen.",
  ].filter((remark) => remark !== false);
}
