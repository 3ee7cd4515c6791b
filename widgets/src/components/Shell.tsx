import type { ComponentChildren } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import type { Connection } from "../connection";

const WORDS = {
  ready: "",
  waiting:
    "Waiting for the kernel. It may be busy with a cell; if it was restarted, run this cell again.",
  gone: "The kernel that held these results has stopped or restarted. Run the cell again to explore them.",
};

/** The frame of any of our widgets: the theme, and the state of the kernel. */
export function Shell({
  connection,
  children,
}: {
  connection: Connection;
  children: ComponentChildren;
}) {
  const [state, setState] = useState(connection.state);
  useLayoutEffect(() => {
    connection.onState = setState;
    setState(connection.state);
  }, [connection]);
  return (
    <div class="tracemodel" onFocusCapture={keepKeys}>
      <div class={`tm-kernel tm-kernel-${state}`} role="status">
        {WORDS[state]}
      </div>
      {children}
    </div>
  );
}

/**
 * JupyterLab and Notebook 7 would take the arrow keys and letters as their shortcuts. Those match
 * the focused element itself, so the mark is not enough on one around it.
 */
function keepKeys({ target }: FocusEvent) {
  (target as Element).setAttribute("data-lm-suppress-shortcuts", "true");
}
