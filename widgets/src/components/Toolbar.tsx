import { useContext } from "preact/hooks";
import { ChannelContext } from "../channel";
import { download } from "../download";
import { counted } from "../format";
import type { Navigation } from "../hooks/useNavigation";
import type { Listing, Screen } from "../protocol";
import { Actions } from "./Actions";
import { Stepper } from "./Stepper";
import { type Tab, Tabs } from "./Tabs";

interface Props {
  screen: Screen;
  navigation: Navigation;
  /** The rows of "All tensors", which are what is exported. */
  listing: Listing;
  tab: Tab;
  onTab: (tab: Tab) => void;
}

export function Toolbar({ screen: { steps }, navigation, listing, tab, onTab }: Props) {
  const channel = useContext(ChannelContext);
  const { view } = navigation;
  const which = listing.text.trim() ? "the tensors that match the filter" : "all tensors";
  return (
    <div class="tm-toolbar">
      <Tabs tab={tab} onTab={onTab} />
      <input
        type="search"
        class="tm-filter"
        placeholder="Filter by name or type"
        aria-label="Filter"
        spellcheck={false}
        value={view.filter}
        onInput={(event) => navigation.setFilter(event.currentTarget.value)}
      />
      {tab === "Layers" && steps && steps.first < steps.last && (
        <Stepper label="step" value={view.step} {...steps} onChange={navigation.toStep} />
      )}
      {tab === "Layers" && (
        <label title="Show repeated blocks instead of folding them">
          <input
            type="checkbox"
            checked={!view.prune}
            onChange={(event) => navigation.setPrune(!event.currentTarget.checked)}
          />
          all layers
        </label>
      )}
      <Actions
        actions={[
          {
            label: "DataFrame",
            title: `Put the table of ${which} in a new variable`,
            async run() {
              const { variable, rows } = await channel.ask("dataframe", { listing });
              return (
                <>
                  {counted(rows, "row")} now in <code>{variable}</code>
                </>
              );
            },
          },
          {
            label: "CSV",
            title: `Download the table of ${which}`,
            run: async (report) => download(channel, await channel.ask("csv", { listing }), report),
          },
        ]}
      />
    </div>
  );
}
