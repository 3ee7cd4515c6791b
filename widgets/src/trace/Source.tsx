import { useState } from "preact/hooks";
import type { Frame } from "../protocol";
import { Stack } from "./Stack";

/** The line that made a call, and on a click the whole stack. */
export function Source({ call, frame }: { call: number; frame: Frame }) {
  const [open, setOpen] = useState(false);
  return (
    <>
      <button
        type="button"
        class="tm-source"
        title={open ? "Hide the call stack" : "Show the call stack"}
        aria-expanded={open}
        onClick={() => setOpen(!open)}
      >
        <span class="tm-twisty" />
        <span class="tm-place">{frame.place}</span> <code>{frame.code}</code>
      </button>
      {open && <Stack call={call} />}
    </>
  );
}
