import { useContext } from "preact/hooks";
import { ChannelContext } from "../channel";
import { Drawer } from "../components/Drawer";
import { TensorPicture } from "../heatmap/TensorPicture";
import type { Load } from "../heatmap/useTiles";
import type { Attempt } from "../hooks/useAttempt";
import { DifferenceMaps } from "./DifferenceMaps";
import { isKept } from "./metricsColumns";
import { type Chosen, type Difference, SIDES, type Side } from "./protocol";

type Loader = (side: Side | "difference") => Load;

interface Props {
  attempt: Attempt<Chosen, Difference>;
  unit: string;
  onClose: () => void;
}

export function titleOf({ call, tensors: { role, reference, candidate } }: Chosen): string {
  return `${call.name} · ${role === "grad" ? "gradient of " : ""}${(reference ?? candidate)?.name}`;
}

export function DifferencePanel({ attempt: { subject, result, problem }, unit, onClose }: Props) {
  const channel = useContext(ChannelContext);
  const { call, tensors } = subject;
  const named = tensors.reference ?? tensors.candidate;
  const loader: Loader = (side) => (query) =>
    channel.ask("differenceTile", { row: tensors.row, side, ...query });
  return (
    <Drawer
      label="Heatmaps"
      title={titleOf(subject)}
      subtitle={`${unit} ${call.step} · ${named?.type}`}
      waiting={
        !result && (isKept(tensors) ? "Reading the values…" : "Recomputing what was not kept…")
      }
      problem={problem}
      onClose={onClose}
    >
      {result && <Contents key={subject} difference={result} loader={loader} />}
    </Drawer>
  );
}

function Contents({ difference, loader }: { difference: Difference; loader: Loader }) {
  const { reference, candidate, worst, rearranged } = difference;
  const { layout } = reference;
  const alone = SIDES.map((side) => {
    const { shape, remark } = difference[side];
    return (
      <div key={side}>
        <strong>{side}</strong> <span class="tm-faint">{remark || `[${shape.join(", ")}]`}</span>
        <TensorPicture overview={difference[side]} load={loader(side)} />
      </div>
    );
  });
  return (
    <>
      {rearranged && (
        <p class="tm-faint">
          {worst
            ? `The shapes differ, so both are shown as [${reference.shape.join(", ")}].`
            : "The shapes differ, so there is no difference to draw."}
        </p>
      )}
      {worst && layout ? (
        <DifferenceMaps {...difference} {...{ worst, layout }} load={loader("difference")} />
      ) : (
        alone
      )}
      {reference.variable && (
        <div class="tm-handover">
          <span>
            Now in <code class="tm-variable">{reference.variable}</code> and{" "}
            <code class="tm-variable">{candidate.variable}</code>
          </span>
        </div>
      )}
    </>
  );
}
