import { ChannelContext } from "../channel";
import { Stepper } from "../components/Stepper";
import { grouped } from "../format";
import type { AppProps } from "../mount";
import type { Screen } from "../protocol";
import { TraceView } from "./TraceView";
import { useRank } from "./useRank";

/** A run of several ranks, of which one shows at a time. */
export function RankedApp({ screen: opening, selection }: AppProps<Screen>) {
  const { screen, channel, rank, whereabouts, problem, toRank, toCall } = useRank(
    opening,
    selection,
  );
  const { saved = [], worldSize = 1 } = screen.ranks ?? {};
  const missing = worldSize - saved.length;
  return (
    <>
      <div class="tm-band">
        <Stepper label="rank" value={rank} first={0} last={worldSize - 1} onChange={toRank} />
        {missing > 0 && <span class="tm-badge tm-bad">{grouped(missing)} missing</span>}
        {problem && (
          <span class="tm-bad" role="alert">
            {problem}
          </span>
        )}
      </div>
      <ChannelContext.Provider value={channel}>
        <TraceView
          key={screen}
          screen={screen}
          selection={selection.rank === rank ? selection : undefined}
          whereabouts={whereabouts}
          onRank={toCall}
        />
      </ChannelContext.Provider>
    </>
  );
}
