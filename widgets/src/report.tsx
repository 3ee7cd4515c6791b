/** The page of a report: the widget, with `Report` in the place of a kernel. */

import { render } from "preact";
import { Channel, ChannelContext, problemOf } from "./channel";
import { ComparisonApp } from "./comparison/ComparisonApp";
import { Shell } from "./components/Shell";
import { Report } from "./report/Report";
import { readTranscripts } from "./report/Transcript";
import { TraceApp } from "./trace/TraceApp";
import "./mount";
import "./styles/comparison.css";
import "./styles/report.css";

async function show(main: HTMLElement) {
  const data = document.querySelector('script[type="application/gzip"]')?.textContent ?? "";
  const report = new Report(await readTranscripts(data));
  const screen = report.opening;
  const App = main.dataset.kind === "comparison" ? ComparisonApp : TraceApp;
  const channel = new Channel(report, screen);
  const selection = { wanted: screen.place.selected, rank: screen.scope.rank, publish() {} };
  main.replaceChildren();
  render(
    <Shell connection={report} token="">
      <ChannelContext.Provider value={channel}>
        <App screen={screen as never} selection={selection} />
      </ChannelContext.Provider>
    </Shell>,
    main,
  );
}

const main = document.querySelector("main") as HTMLElement;
show(main).catch((error) =>
  main.append(`The rest cannot be shown. The file may be damaged: ${problemOf(error)}`),
);
