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
    // Without the attribute, JupyterLab would take the arrow keys and letters as its shortcuts.
    <div class="tracemodel" data-lm-suppress-shortcuts="true">
      <div class={`tm-kernel tm-kernel-${state}`} role="status">
        {WORDS[state]}
      </div>
      {children}
    </div>
  );
}
