import { useContext, useLayoutEffect, useRef } from "preact/hooks";
import { ChannelContext } from "../channel";
import { download } from "../download";
import type { Attempt } from "../hooks/useMaterialize";
import type { Materialized } from "../protocol";
import { type Action, Actions } from "./Actions";
import { TensorPicture } from "./TensorPicture";

/** The materialized tensor, or why there is none. */
export function TensorPanel({ attempt, onClose }: { attempt: Attempt; onClose: () => void }) {
  const { row, tensor, problem } = attempt;
  const panel = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    if (tensor || problem) panel.current?.scrollIntoView({ block: "nearest" });
  }, [tensor, problem]);
  return (
    <section class="tm-tensor" aria-label="Materialized tensor" ref={panel}>
      <div class="tm-title">
        <strong>
          {row.path} · {row.role === "grad" && "gradient of "}
          {row.name}
        </strong>
        <span class="tm-faint">
          step {row.step} · {row.device} {row.dtype}
          {row.shape}
        </span>
        <button type="button" class="tm-close" aria-label="Close" title="Close" onClick={onClose}>
          ×
        </button>
      </div>
      {problem && (
        <p class="tm-problem" role="alert">
          {problem}
        </p>
      )}
      {!problem && !tensor && <p class="tm-empty">Reading the values…</p>}
      {tensor && <Contents key={tensor.variable} tensor={tensor} />}
    </section>
  );
}

function Contents({ tensor }: { tensor: Materialized }) {
  const channel = useContext(ChannelContext);
  const { slot, code, histogram, remark } = tensor;
  const copy: Action = {
    label: "Copy code",
    title: "Copy the code that gets this tensor",
    async run() {
      if (!navigator.clipboard) return "This page may not copy: select the code instead.";
      await navigator.clipboard.writeText(code ?? "");
      return "Copied";
    },
  };
  const save: Action = {
    label: "Download .safetensors",
    title: "Download the recorded values",
    run: async (report) => download(channel, await channel.ask("safetensors", { slot }), report),
  };
  return (
    <>
      {remark && <p class="tm-faint">{remark}</p>}
      {histogram && (
        <TensorPicture
          shape={tensor.shape}
          distribution={histogram}
          load={(query) => channel.ask("tile", { slot, ...query })}
        />
      )}
      <div class="tm-handover">
        <span>
          Now in <code class="tm-variable">{tensor.variable}</code>
        </span>
        {code && <code class="tm-code">{code}</code>}
        <Actions actions={code ? [copy, save] : [save]} />
      </div>
    </>
  );
}
