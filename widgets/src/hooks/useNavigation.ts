import { useContext, useRef, useState } from "preact/hooks";
import { ChannelContext, problemOf } from "../channel";
import { KernelGone } from "../connection";
import type { Line, Place, View } from "../protocol";

/** A jump is an object so that two jumps to the same line differ. */
export interface Jump {
  line: number;
}

/** What the tree shows and which call is selected, and every way to change that. */
export function useNavigation(opening: Place) {
  const channel = useContext(ChannelContext);
  const [, redraw] = useState({});
  const state = useRef({
    view: opening.view,
    selected: opening.selected,
    nearest: opening.nearest,
    jump: { line: opening.line ?? 0 } as Jump,
    problem: "",
  }).current;
  const queue = useRef(Promise.resolve());

  const change = (changes: Partial<typeof state>) => {
    // Other rows would never come, and those on the page would be lost.
    const isRefused = channel.isGone && changes.view;
    Object.assign(
      state,
      isRefused ? { problem: problemOf(new KernelGone()) } : { problem: "", ...changes },
    );
    redraw({});
  };
  const alter = (changes: Partial<View>) => change({ view: { ...state.view, ...changes } });
  // Each move starts where the last one ended, so three quick clicks go three steps.
  const move = (ask: () => Promise<Place>) => {
    queue.current = queue.current
      .then(async () => {
        const before = { ...state };
        const { view, selected, line, nearest } = await ask();
        // What was typed or selected meanwhile is newer than the answer.
        const { filter } = state.view.filter === before.view.filter ? view : state.view;
        change({ view: { ...view, filter }, nearest });
        if (state.selected !== before.selected) return;
        change({ selected, jump: line === null ? state.jump : { line } });
      })
      .catch((error) => change({ problem: problemOf(error) }));
  };
  const reveal = (call: number | null) => {
    change({ selected: call });
    if (call === null) return;
    move(() => channel.ask("reveal", { view: state.view, call: state.selected ?? call }));
  };
  // While a step without calls is on display, the selection lies in another.
  const showSelected = () => state.nearest || channel.isGone || reveal(state.selected);
  const toStep = (step: (current: number) => number) =>
    move(() => {
      const { view, selected } = state;
      return channel.ask("step", { view, selected, step: step(view.step) });
    });

  return {
    ...state,
    reveal,
    showSelected,
    toStep,
    select: (selected: number | null) => change({ selected }),
    setOpen: (line: Line, open: boolean) => alter(opened(state.view, line, open)),
    setFilter(filter: string) {
      change({ view: { ...state.view, filter }, jump: { line: 0 } });
      if (!filter) showSelected();
    },
    setPrune(prune: boolean) {
      alter({ prune, unfolded: [] });
      if (!state.view.filter) showSelected();
    },
  };
}

export type Navigation = ReturnType<typeof useNavigation>;

function opened(view: View, line: Line, open: boolean): Partial<View> {
  const added = open ? [line.call] : [];
  if (line.kind !== "fold") {
    return { open: [...view.open.filter((call) => call !== line.call), ...added] };
  }
  const others = view.unfolded.filter((call) => call < line.call || call > line.last);
  return { unfolded: [...others, ...added] };
}
