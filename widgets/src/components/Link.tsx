import type { ComponentChildren } from "preact";

interface Props {
  title?: string;
  "aria-label"?: string;
  tabIndex?: number;
  onFocus?: () => void;
  onClick: () => void;
  children: ComponentChildren;
}

/** A button that looks like a link. */
export function Link(props: Props) {
  return <button type="button" class="tm-link" {...props} />;
}

/** Long paths begin alike, so it is their beginning that is cut off. */
export function PathLink({ path, onClick }: { path: string; onClick: () => void }) {
  return (
    <button type="button" class="tm-link tm-path" onClick={onClick}>
      <bdi>{path}</bdi>
    </button>
  );
}
