import { useContext, useLayoutEffect, useRef, useState } from "preact/hooks";
import { ChannelContext, type Given, problemOf } from "../channel";
import type { Selection } from "../hooks/useSharedSelection";
import { LAYERS } from "../hooks/useTabs";
import type { Screen } from "../protocol";
import type { Whereabouts } from "./TraceView";

/** The rank on display, and the ways to another. The `rank` trait is kept equal to it. */
export function useRank(opening: Screen, selection: Selection) {
  const first = useContext(ChannelContext);
  const [, redraw] = useState({});
  const [state] = useState({
    screen: opening,
    channel: first,
    rank: opening.scope.rank ?? 0,
    whereabouts: { ...opening.place, tab: LAYERS } as Whereabouts,
    problem: "",
  });
  const queue = useRef(Promise.resolve());
  const traits = useRef(selection);
  traits.current = selection;

  // Each move starts where the last one ended, so three quick clicks go three ranks.
  const move = (target: () => Given<"rank">) => {
    queue.current = queue.current
      .then(async () => {
        const [given, before] = [target(), traits.current];
        if (given.rank === state.rank) return;
        const screen = await state.channel.ask("rank", given);
        Object.assign(state, { screen, channel: first.to(screen), rank: given.rank, problem: "" });
        Object.assign(state.whereabouts, screen.place);
        // What Python has set meanwhile is newer than the answer.
        const { rank, wanted, publish } = traits.current;
        const isOvertaken =
          before.rank === given.rank && (rank !== before.rank || wanted !== before.wanted);
        if (!isOvertaken) publish(screen.place.selected, given.rank);
      })
      .catch((error) => {
        state.problem = problemOf(error);
        selection.publish(state.whereabouts.selected, state.rank);
      })
      .then(() => redraw({}));
  };
  const toRank = (next: (current: number) => number, typed = false) =>
    move(() => {
      const { view, selected } = state.whereabouts;
      const rank = typed ? next(state.rank) : nearestSaved(state, next(state.rank));
      return { rank, origin: state.rank, view, selected };
    });
  /** `selected` is a call on `rank`, so the rows that are open here mean nothing to it. */
  const callOn = (rank: number, selected: number | null) => {
    const view = { ...state.whereabouts.view, open: [], unfolded: [] };
    return { rank, origin: rank, view, selected };
  };
  const toCall = (rank: number, call: number) => move(() => callOn(rank, call));
  useLayoutEffect(() => {
    move(() => callOn(traits.current.rank ?? state.rank, traits.current.wanted));
  }, [selection.rank]);
  return { ...state, toRank, toCall };
}

/** A missing rank is passed over. With none beyond it, the kernel says why it is missing. */
function nearestSaved({ rank, screen }: { rank: number; screen: Screen }, wanted: number): number {
  const onward =
    (screen.report?.ranks ?? screen.ranks?.saved)?.filter(
      (one) => (one - rank) * (wanted - rank) > 0,
    ) ?? [];
  return onward.at(wanted > rank ? 0 : -1) ?? wanted;
}
