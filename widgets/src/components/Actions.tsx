import type { ComponentChildren } from "preact";
import { useState } from "preact/hooks";
import { problemOf } from "../channel";
import { ONCE } from "../keys";

export interface Action {
  label: string;
  title: string;
  /** For a button that switches something on and off. */
  pressed?: boolean;
  /** Gives what to say when it is done, and may `report` progress until then. */
  run: (tell: (progress: ComponentChildren) => void) => Promise<ComponentChildren>;
}

/** Buttons, and beside them how the last one fared. */
export function Actions({ actions }: { actions: Action[] }) {
  const [running, setRunning] = useState<string[]>([]);
  const [outcome, setOutcome] = useState<ComponentChildren>(null);
  async function start({ label, run }: Action) {
    if (running.includes(label)) return;
    setRunning((labels) => [...labels, label]);
    setOutcome(null);
    const failed = (error: unknown) => <span class="tm-bad">{problemOf(error)}</span>;
    setOutcome(await run(setOutcome).catch(failed));
    setRunning((labels) => labels.filter((other) => other !== label));
  }
  return (
    <div class="tm-actions" {...ONCE}>
      <output>{outcome}</output>
      {actions.map((action) => (
        <button
          type="button"
          key={action.label}
          title={action.title}
          aria-pressed={action.pressed}
          aria-busy={running.includes(action.label)}
          onClick={() => start(action)}
        >
          {action.label}
        </button>
      ))}
    </div>
  );
}

export function copying(label: string, title: string, text: string): Action {
  return {
    label,
    title,
    async run() {
      if (!navigator.clipboard) return "This page may not copy: select the code instead.";
      await navigator.clipboard.writeText(text);
      return "Copied";
    },
  };
}
