import type { ComponentChildren } from "preact";
import { useLayoutEffect, useState } from "preact/hooks";
import { type Channel, ChannelContext } from "../channel";

const WORDS = {
  ready: "",
  waiting:
    "Waiting for the kernel. It may be busy with a cell; if it was restarted, run this cell again.",
  gone: "The kernel that held this trace has stopped or restarted. Run the cell again to explore it.",
};

/** The frame of any of our widgets: the theme, the channel, and the state of the kernel. */
export function Shell({ channel, children }: { channel: Channel; children: ComponentChildren }) {
  const [state, setState] = useState(channel.state);
  useLayoutEffect(() => {
    channel.onState = setState;
    setState(channel.state);
  }, [channel]);
  return (
    // Without the attribute, JupyterLab would take the arrow keys and letters as its shortcuts.
    <div class="tracemodel" data-lm-suppress-shortcuts="true">
      <div class={`tm-kernel tm-kernel-${state}`} role="status">
        {WORDS[state]}
      </div>
      <ChannelContext.Provider value={channel}>{children}</ChannelContext.Provider>
    </div>
  );
}
