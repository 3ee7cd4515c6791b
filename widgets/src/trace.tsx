import type { AnyModel, RenderProps } from "@anywidget/types";
import { render } from "preact";
import { Channel } from "./channel";
import { Shell } from "./components/Shell";
import { TraceApp } from "./components/TraceApp";
import type { Screen } from "./protocol";
import "./styles/base.css";
import "./styles/tree.css";
import "./styles/table.css";
import "./styles/pictures.css";

interface State {
  selected: number | null;
  token: string;
  _screen: Screen;
}

function show(model: AnyModel<State>, el: HTMLElement): () => void {
  const screen = model.get("_screen");
  const channel = new Channel(model, screen.answers);
  const onSelect = (call: number | null) => {
    if (channel.state === "gone" || call === model.get("selected")) return;
    model.set("selected", call);
    model.save_changes();
  };
  const draw = () =>
    render(
      <Shell channel={channel}>
        {/* A rule also hides an output that is added later, and it goes away with this view. */}
        <style>{`.tracemodel-static[data-trace="${CSS.escape(model.get("token"))}"]{display:none!important}`}</style>
        <TraceApp screen={screen} wanted={model.get("selected")} onSelect={onSelect} />
      </Shell>,
      el,
    );
  el.classList.add("tracemodel-host");
  draw();
  model.on("change:selected", draw);
  return () => {
    model.off("change:selected", draw);
    channel.close();
    render(null, el);
  };
}

export default { render: ({ model, el }: RenderProps<State>) => show(model, el) };
