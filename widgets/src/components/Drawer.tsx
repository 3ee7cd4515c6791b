import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { scrollTo } from "../keys";
import { Problem } from "./Problem";
import { Activity } from "./Shell";

interface Props {
  label: string;
  title: string;
  subtitle: string;
  /** What is being done, until the contents come. */
  waiting: string | false;
  problem?: string;
  onClose: () => void;
  children: ComponentChildren;
}

/** What a click has opened at the foot of the widget, or why there is nothing. */
export function Drawer({ label, title, subtitle, waiting, problem, onClose, children }: Props) {
  const panel = useRef<HTMLElement>(null);
  useLayoutEffect(() => {
    scrollTo(panel.current);
  }, [waiting, problem]);
  return (
    <section class="tm-tensor" aria-label={label} ref={panel}>
      <div class="tm-title">
        <strong>{title}</strong>
        <span class="tm-faint">{subtitle}</span>
        <button type="button" class="tm-close" aria-label="Close" title="Close" onClick={onClose}>
          ×
        </button>
      </div>
      <Problem text={problem} />
      {!problem && waiting && (
        <p class="tm-empty">
          <Activity text={waiting} />
        </p>
      )}
      {children}
    </section>
  );
}
