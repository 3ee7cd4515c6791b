import { rgb } from "d3-color";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { coloursFor, type Extent } from "./colours";

const NO_VALUES = { low: 0, high: 0, typical: 1 };

/** A scale of colours for `extent`, and the way to make it logarithmic. */
export function useColours(extent: Extent | null, dark: boolean) {
  const [logarithmic, onLogarithmic] = useState<boolean | null>(null);
  const colours = useMemo(
    () => coloursFor(extent ?? NO_VALUES, logarithmic, dark),
    [extent, logarithmic, dark],
  );
  return { colours, onLogarithmic, isEmpty: !extent };
}

export type Colouring = ReturnType<typeof useColours>;

/**
 * Whether the page is dark. Put the props on an empty element. No host announces a new theme, but
 * the styles give that element a transition of its colour, whose end is an event. JupyterLab hides
 * the page meanwhile, which prevents a transition but starts an animation again.
 */
export function useDark() {
  const ref = useRef<HTMLElement>(null);
  const [dark, setDark] = useState(false);
  function look() {
    if (ref.current) setDark(rgb(getComputedStyle(ref.current).color).g < 110);
  }
  useLayoutEffect(look, []);
  return [dark, { ref, class: "tm-theme", onTransitionEnd: look, onAnimationEnd: look }] as const;
}
