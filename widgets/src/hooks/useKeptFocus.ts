import { useLayoutEffect, useRef } from "preact/hooks";

const MOST_REMEMBERED = 30;

/**
 * Keeps the focus within the element that gets this ref, when what had it is removed or hidden.
 * It would otherwise fall to the notebook, where the next key is a shortcut that edits cells.
 */
export function useKeptFocus() {
  const ref = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const root = ref.current;
    if (!root) return;
    let earlier: HTMLElement[] = [];
    let latest: { element: HTMLElement; around: HTMLElement[]; inPanel: boolean } | null = null;

    function note({ target }: FocusEvent) {
      const element = target as HTMLElement;
      const inPanel = element.closest(".tracemodel [role=tabpanel]") !== null;
      latest = { element, around: focusableAround(element), inPanel };
      earlier = [element, ...earlier.filter((other) => other !== element && other.isConnected)];
      earlier.splice(MOST_REMEMBERED);
      // JupyterLab and Notebook 7 would take the arrow keys and letters as their shortcuts. Those
      // match the focused element itself, so the mark is not enough on one around it.
      element.setAttribute("data-lm-suppress-shortcuts", "true");
    }
    const rescue = () => {
      const focused = (root.getRootNode() as Document | ShadowRoot).activeElement;
      if (!latest || (isShown(latest.element) && focused === latest.element)) return;
      const { element, around, inPanel } = latest;
      latest = null;
      // The user has moved on, if the element is still there or another one has the focus.
      if (isShown(element) || (focused && focused !== element && !focused.contains(root))) return;
      const homes = ["[role=tree]", "[role=tab][aria-selected=true]"].flatMap((selector) => [
        ...root.querySelectorAll<HTMLElement>(selector),
      ]);
      // A drawer or a form gives the focus back to the button that opened it.
      const heirs = [...around, ...(inPanel ? [] : earlier), ...homes];
      heirs.find((heir) => root.contains(heir) && isShown(heir))?.focus({ preventScroll: true });
    };
    const observer = new MutationObserver(rescue);
    observer.observe(root, { childList: true, subtree: true, attributeFilter: ["hidden"] });
    root.addEventListener("focusin", note);
    // Deferred, since a browser tells of the loss before it removes the element.
    root.addEventListener("focusout", () => setTimeout(rescue));
    return () => observer.disconnect();
  }, []);
  return ref;
}

function isShown(element: HTMLElement): boolean {
  return element.getClientRects().length > 0;
}

function focusableAround(element: HTMLElement): HTMLElement[] {
  const outer = element.parentElement?.closest<HTMLElement>("[tabindex]");
  return outer ? [outer, ...focusableAround(outer)] : [];
}
