import type { ComponentChildren } from "preact";

interface Props {
  title?: string;
  "aria-label"?: string;
  onClick: () => void;
  children: ComponentChildren;
}

/** A button that looks like a link. */
export function Link(props: Props) {
  return <button type="button" class="tm-link" {...props} />;
}
