import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Problem } from "../components/Problem";
import { Activity } from "../components/Shell";
import { classes } from "../format";
import type { Fetched } from "../hooks/useAnswer";
import { scrollTo } from "../keys";
import type { Tile } from "./tile";

/** Maps that may be those of an earlier slice. The banner about the kernel is far above them. */
export function AwaitedMaps(props: { fetched: Fetched<Tile[]>; children: ComponentChildren }) {
  const { stale, problem, value } = props.fetched;
  const frame = useRef<HTMLDivElement>(null);
  // The panel was brought into sight before it had its maps, and so its height.
  useLayoutEffect(() => {
    if (value) scrollTo(frame.current?.closest("section"));
  }, [!value]);
  return (
    <div class="tm-awaited" ref={frame}>
      <Problem text={problem} />
      {stale && !problem && (
        <p class="tm-pending" role="status">
          <span>
            <Activity text="Waiting for the kernel…" />
            {value && " The map below is out of date."}
          </span>
        </p>
      )}
      <div class={classes(stale && "tm-stale", !value && !problem && "tm-blank")}>
        {props.children}
      </div>
    </div>
  );
}
