import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import { ChannelContext, type Given } from "../channel";
import { useLatest } from "../hooks/useAnswer";
import { useAttempt } from "../hooks/useAttempt";
import { isRepeat, ONCE, onEnter } from "../keys";

/** Asks for a folder, and says where the trace went or why it did not. */
export function SaveForm({ onClose }: { onClose: () => void }) {
  const channel = useContext(ChannelContext);
  const suggestion = useLatest("folder", () => channel.ask("folder", {}));
  const [typed, setTyped] = useState<string | null>(null);
  const folder = typed ?? suggestion.value?.folder ?? "";
  const { attempt, start, dismiss } = useAttempt((given: Given<"save">) =>
    channel.ask("save", given),
  );
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => {
    input.current?.focus();
    if (typed === null) input.current?.select();
  }, [suggestion.value]);

  const { result, problem = suggestion.problem } = attempt ?? {};
  const busy = attempt !== null && !result && !problem;
  const taken = result?.saved === false;
  function onSubmit(event: Event) {
    event.preventDefault();
    if (!busy && !taken && folder.trim()) start({ folder: folder.trim(), replace: false });
  }
  function onReplace(event: MouseEvent) {
    // Only a click of its own answers the question, and only for the path that was asked about.
    if (isRepeat(event) || !result) return;
    input.current?.focus();
    start({ folder: result.path, replace: true });
  }
  return (
    <form
      class="tm-band"
      aria-label="Save the trace"
      onSubmit={onSubmit}
      onKeyDown={(event) => event.key === "Escape" && onClose()}
      onKeyDownCapture={ONCE.onKeyDownCapture}
    >
      <label class="tm-folder">
        Folder
        <input
          ref={input}
          value={folder}
          readOnly={busy}
          spellcheck={false}
          onKeyDown={onEnter(onSubmit)}
          onInput={(event) => {
            setTyped(event.currentTarget.value);
            dismiss();
          }}
        />
      </label>
      <span class="tm-primary">
        <button type="submit" aria-busy={busy} aria-disabled={taken} {...ONCE}>
          Save here
        </button>
      </span>
      <button type="button" onClick={onClose}>
        Close
      </button>
      <output>
        {problem && <span class="tm-bad">{problem}</span>}
        {busy && "Saving…"}
        {taken && (
          <span class="tm-question">
            {result.path} already holds a trace. Choose another folder, or
            <button type="button" onClick={onReplace}>
              Replace
            </button>
          </span>
        )}
        {result?.saved && (
          <>
            Saved. Open it with{" "}
            <code class="tm-code">tracemodel.load({JSON.stringify(result.path)})</code>
          </>
        )}
        {!attempt && suggestion.value && (
          <span class="tm-faint">The kernel works in {suggestion.value.within}.</span>
        )}
      </output>
    </form>
  );
}
