import { useLayoutEffect, useState } from "preact/hooks";
import type { Navigation } from "./useNavigation";

export interface Selection {
  /** The `selected` trait, which Python may set. */
  wanted: number | null;
  /** The `rank` trait, which `wanted` is a call on. */
  rank?: number;
  publish: (call: number | null, rank?: number) => void;
}

/** Keep the trait and the selection equal, whichever of them changed. */
export function useSharedSelection({ selected, reveal }: Navigation, selection?: Selection) {
  const [seen] = useState({ wanted: selected, selected });
  useLayoutEffect(() => {
    if (!selection) return;
    const [{ wanted, publish }, before] = [selection, { ...seen }];
    Object.assign(seen, { wanted, selected });
    if (wanted === selected) return;
    if (wanted !== before.wanted) reveal(wanted);
    else if (selected !== before.selected) publish(selected);
  });
}
