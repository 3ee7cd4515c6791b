import { useContext } from "preact/hooks";
import { ChannelContext } from "../channel";
import { type Action, Actions, copying } from "../components/Actions";
import { Drawer } from "../components/Drawer";
import { TensorPicture } from "../heatmap/TensorPicture";
import type { Attempt } from "../hooks/useAttempt";
import type { Materialized, Screen, Subject } from "../protocol";
import { download } from "./download";
import { isRecomputable } from "./tensorColumns";

const RECOMPUTING = "No copy was kept. Recomputing it by running its step again…";
const RECOMPUTED = "Recomputed. Its fingerprint equals the recorded one.";
const DERIVING = "Running its step again…";
const JOINED = "This is the whole tensor, joined from what the ranks saved.";
const SHARD = "This is only the part that this rank holds.";

interface Props {
  attempt: Attempt<Subject, Materialized>;
  screen: Screen;
  onClose: () => void;
}

/** The materialized tensor, or why there is none. */
export function TensorPanel({ attempt, screen, onClose }: Props) {
  const { subject, result: tensor, problem } = attempt;
  const row = "role" in subject ? subject : undefined;
  const recomputes = screen.replays && row && isRecomputable(row);
  const kind = row
    ? `${row.device} ${row.dtype}${row.shape} ${row.placements}`
    : tensor &&
      `[${tensor.shape.join(", ")}] · from a run of the step that gave its recorded results`;
  return (
    <Drawer
      label="Materialized tensor"
      title={`${subject.path} · ${row?.role === "grad" ? "gradient of " : ""}${subject.name}`}
      subtitle={`${screen.unit} ${subject.step}${kind ? ` · ${kind}` : ""}`}
      waiting={!tensor && (recomputes ? RECOMPUTING : row ? "Reading the values…" : DERIVING)}
      problem={problem}
      onClose={onClose}
    >
      {tensor && recomputes && <p class="tm-faint">{RECOMPUTED}</p>}
      {tensor && row?.placements && <p class="tm-faint">{screen.ranks ? JOINED : SHARD}</p>}
      {tensor && <Contents key={attempt.subject} tensor={tensor} />}
    </Drawer>
  );
}

function Contents({ tensor }: { tensor: Materialized }) {
  const channel = useContext(ChannelContext);
  const { slot, code, remark } = tensor;
  const copy = copying("Copy code", "Copy the code that gets this tensor", code ?? "");
  const save: Action = {
    label: "Download .safetensors",
    title: "Download the recorded values",
    run: async (tell) => download(channel, await channel.ask("safetensors", { slot }), tell),
  };
  return (
    <>
      {remark && <p class="tm-faint">{remark}</p>}
      <TensorPicture overview={tensor} load={(query) => channel.ask("tile", { slot, ...query })} />
      {!channel.isReport && (
        <div class="tm-handover">
          {tensor.variable && (
            <span>
              Now in <code class="tm-variable">{tensor.variable}</code>
            </span>
          )}
          {code && <code class="tm-code">{code}</code>}
          <Actions actions={code ? [copy, save] : [save]} />
        </div>
      )}
    </>
  );
}
