/** A notebook cancels what Enter would do in a text box, so the key has to be handled. */
export function onEnter(action: (event: KeyboardEvent) => void) {
  return (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation();
    action(event);
  };
}

/** marimo puts a widget in a shadow root, into which `document.activeElement` does not look. */
export function focusedElement(root: DocumentOrShadowRoot = document): Element | null {
  const focused = root.activeElement;
  return (focused?.shadowRoot && focusedElement(focused.shadowRoot)) ?? focused;
}

/** For a button that a click removes. The focus would fall to the notebook, and its shortcuts. */
export function passFocusTo(selector: string) {
  const widget = focusedElement()?.closest(".tracemodel");
  widget?.querySelector<HTMLElement>(selector)?.focus({ preventScroll: true });
}

/** Whether it is the rest of a double click, or of a key that is held down. */
export function isRepeat(event: MouseEvent | KeyboardEvent): boolean {
  return "repeat" in event ? event.repeat : event.detail > 1;
}

/** Properties by which the buttons in an element act once on a double click or a held Enter. */
export const ONCE = {
  onClickCapture: skipRepeat,
  onKeyDownCapture: (event: KeyboardEvent) => event.key === "Enter" && skipRepeat(event),
};

function skipRepeat(event: MouseEvent | KeyboardEvent) {
  if (!isRepeat(event)) return;
  event.preventDefault();
  event.stopPropagation();
}

/** A report opens with a picture, and must still open at its verdict. */
export function scrollTo(element?: Element | null) {
  if (navigator.userActivation?.hasBeenActive !== false)
    element?.scrollIntoView({ block: "nearest" });
}
