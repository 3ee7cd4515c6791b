import { useContext, useState } from "preact/hooks";
import { type Channel, ChannelContext } from "../channel";
import { focusedElement } from "../keys";
import type { AppProps } from "../mount";
import type { Screen } from "../protocol";
import { RankedApp } from "./RankedApp";
import { TraceView } from "./TraceView";

export function TraceApp(props: AppProps<Screen>) {
  return props.screen.ranks ? <RankedApp {...props} /> : <ZoomableApp {...props} />;
}

/** A trace, or in its place the operators of one of its calls. */
function ZoomableApp({ screen, selection }: AppProps<Screen>) {
  const channel = useContext(ChannelContext);
  const [zoom, setZoom] = useState<{ screen: Screen; channel: Channel } | null>(null);
  async function zoomTo(call: number) {
    const zoomed = await channel.ask("zoom", { call });
    setZoom({ screen: zoomed, channel: channel.to(zoomed) });
  }
  function back() {
    // Without a kernel there is nothing left to free.
    channel.ask("unzoom", { ticket: zoom?.screen.scope.zoom ?? "" }).catch(() => {});
    setZoom(null);
  }
  return (
    <>
      <div hidden={zoom !== null}>
        <TraceView screen={screen} selection={selection} onZoom={zoomTo} />
      </div>
      {zoom && (
        <section aria-label="Operators" key={zoom.screen.scope.zoom}>
          <div class="tm-band">
            <button type="button" onClick={back} ref={takeFocus}>
              ← Back to the trace
            </button>
            <span class="tm-faint">One call, run again with its operators recorded</span>
          </div>
          <ChannelContext.Provider value={zoom.channel}>
            <TraceView screen={zoom.screen} />
          </ChannelContext.Provider>
        </section>
      )}
    </>
  );
}

/** The button that was clicked is hidden now. Focus that has moved elsewhere stays there. */
function takeFocus(button: HTMLElement | null) {
  const focused = focusedElement();
  const isOurs = focused === document.body || button?.closest(".tracemodel")?.contains(focused);
  if (isOurs) queueMicrotask(() => button?.focus({ preventScroll: true }));
}
