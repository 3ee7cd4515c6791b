import { useContext } from "preact/hooks";
import { ChannelContext } from "../channel";
import { Actions } from "../components/Actions";
import { counted } from "../format";
import type { CostListing, Listing } from "../protocol";
import { download, reporting } from "./download";

interface Props {
  /** The rows of "All tensors" or of "Cost", which are exported. `null` exports the parameters. */
  listing: Listing | CostListing | null;
  onSave: () => void;
}

export function Exports({ listing, onSave }: Props) {
  const channel = useContext(ChannelContext);
  if (channel.isReport) return null;
  const tensors = listing?.text.trim() ? "the tensors that match the filter" : "all tensors";
  const rows = listing && "round" in listing ? "each module's cost" : tensors;
  const which = listing ? rows : "all parameters over the whole run";
  return (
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
          run: async (tell) => download(channel, await channel.ask("csv", { listing }), tell),
        },
        reporting(channel),
        { label: "Save", title: "Save the trace to a folder", run: async () => void onSave() },
      ]}
    />
  );
}
