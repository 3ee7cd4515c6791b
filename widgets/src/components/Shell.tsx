import { type ComponentChildren, createContext } from "preact";
import { useContext, useLayoutEffect, useState } from "preact/hooks";
import type { Answerer, KernelState } from "../connection";
import { useKeptFocus } from "../hooks/useKeptFocus";

const WORDS = {
  ready: "",
  waiting:
    "Waiting for the kernel. It may be busy with a cell; if it was restarted, run this cell again.",
  queued: "Waiting for the running cell to finish: running the model now could change its results.",
  gone:
    "The kernel that held these results is gone: it has stopped or restarted. " +
    "What is on the page can still be read. Run the cell again to explore the rest.",
};

const INSTEAD: Partial<Record<KernelState, string>> = {
  waiting: "Waiting for the kernel…",
  queued: "Waiting for the running cell…",
};

const KernelContext = createContext<KernelState>("ready");

/** What is being done, said where the user clicked, since the banner may be out of sight. */
export function Activity({ text }: { text: string }) {
  return <>{INSTEAD[useContext(KernelContext)] ?? text}</>;
}

interface Props {
  connection: Answerer;
  /** Names the static copy, which shows only while the kernel is gone. */
  token: string;
  children: ComponentChildren;
}

/** The frame of any of our widgets: the theme, and the state of the kernel. */
export function Shell({ connection, token, children }: Props) {
  const [state, setState] = useState(connection.state);
  useLayoutEffect(() => {
    connection.onState = setState;
    setState(connection.state);
  }, [connection]);
  return (
    <div class="tracemodel" ref={useKeptFocus()}>
      {/* A rule also hides an output that is added later, and it goes away with this view. */}
      {state !== "gone" && (
        <style>{`.tracemodel-static[data-trace="${CSS.escape(token)}"]{display:none!important}`}</style>
      )}
      <div class={`tm-kernel tm-kernel-${state}`} role="status">
        {WORDS[state]}
      </div>
      <KernelContext.Provider value={state}>{children}</KernelContext.Provider>
    </div>
  );
}
