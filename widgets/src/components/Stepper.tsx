import { clamp } from "../format";
import { onEnter } from "../keys";

interface Props {
  label: string;
  value: number;
  first: number;
  last: number;
  /** Takes a function of the current value, so that quick clicks add up. */
  onChange: (next: (current: number) => number, typed?: boolean) => void;
}

/** A whole number to type, or to move by one. */
export function Stepper({ label, value, first, last, onChange }: Props) {
  const move = (by: number) => onChange((current) => clamp(current + by, first, last));
  function enter(input: HTMLInputElement) {
    const typed = Math.round(input.valueAsNumber);
    // What was typed may be refused, and the box must then not go on showing it.
    input.value = String(value);
    if (Number.isFinite(typed)) onChange(() => clamp(typed, first, last), true);
  }
  return (
    <span class="tm-stepper">
      {label}
      <button
        type="button"
        aria-label={`Previous ${label}`}
        aria-disabled={value <= first}
        onClick={() => move(-1)}
      >
        ‹
      </button>
      <input
        type="number"
        aria-label={label}
        min={first}
        max={last}
        value={value}
        style={{ width: `${String(last).length + 2}ch` }}
        onChange={(event) => enter(event.currentTarget)}
        onKeyDown={onEnter((event) => enter(event.currentTarget as HTMLInputElement))}
      />
      <button
        type="button"
        aria-label={`Next ${label}`}
        aria-disabled={value >= last}
        onClick={() => move(1)}
      >
        ›
      </button>
      <span class="tm-faint">
        of {first}–{last}
      </span>
    </span>
  );
}
