import type { RenderProps } from "@anywidget/types";
import { type ComponentType, render } from "preact";
import { Channel, ChannelContext } from "./channel";
import { Shell } from "./components/Shell";
import { Connection } from "./connection";
import type { Selection } from "./hooks/useSharedSelection";
import type { Opening } from "./protocol";
import "./styles/base.css";
import "./styles/tree.css";
import "./styles/table.css";
import "./styles/pictures.css";
import "./styles/heatmap.css";
import "./styles/training.css";

interface State<Screen> {
  selected: number | null;
  rank?: number;
  token: string;
  _screen: Screen;
}

const EVENTS = ["change:selected", "change:rank"];

export interface AppProps<Screen> {
  screen: Screen;
  selection: Selection;
}

/** What anywidget needs in order to show `App`. The other half is `notebook/widget.py`. */
export function mount<Screen extends Opening>(App: ComponentType<AppProps<Screen>>) {
  function show({ model, el }: RenderProps<State<Screen>>): () => void {
    const screen = model.get("_screen");
    const connection = new Connection(model);
    const channel = new Channel(connection, screen);
    const publish = (selected: number | null, rank = model.get("rank")) => {
      if (connection.state === "gone") return;
      model.set("selected", selected);
      if (rank !== undefined) model.set("rank", rank);
      model.save_changes();
    };
    const draw = () =>
      render(
        <Shell connection={connection} token={model.get("token")}>
          <ChannelContext.Provider value={channel}>
            <App
              screen={screen}
              selection={{ wanted: model.get("selected"), rank: model.get("rank"), publish }}
            />
          </ChannelContext.Provider>
        </Shell>,
        el,
      );
    el.classList.add("tracemodel-host");
    draw();
    // Deferred, so that a new rank and a call on it are seen together.
    let shown = true;
    const redraw = () => queueMicrotask(() => shown && draw());
    for (const event of EVENTS) model.on(event, redraw);
    return () => {
      shown = false;
      for (const event of EVENTS) model.off(event, redraw);
      connection.close();
      render(null, el);
    };
  }
  return { render: show };
}
