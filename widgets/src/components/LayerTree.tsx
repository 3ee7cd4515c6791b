import type { ComponentChildren } from "preact";
import type { Navigation } from "../hooks/useNavigation";
import { usePages } from "../hooks/usePages";
import { useScroller } from "../hooks/useScroller";
import type { Line } from "../protocol";
import { Problem } from "./Problem";
import { TreeList } from "./TreeList";

interface Props<Drawn> {
  navigation: Navigation;
  unit?: string;
  draw: (line: Drawn) => ComponentChildren;
}

/** `Drawn` is the kind of line that this widget's kernel side sends. */
export function LayerTree<Drawn extends Line>({ navigation, unit = "step", draw }: Props<Drawn>) {
  const { view, selected, jump } = navigation;
  const scroller = useScroller({ firstRow: Math.max(0, jump.line - 7) });
  const rows = usePages("tree", { view }, scroller);

  function onVisit(line: Line, clicked: boolean) {
    if (line.kind === "gap") return;
    const again = line.kind === "fold" || line.call === selected;
    if (line.kind !== "fold") navigation.select(line.call);
    // A first click on an open row only selects it, so that looking never closes anything.
    if (clicked && line.expandable && (again || !line.expanded)) {
      navigation.setOpen(line, !line.expanded);
    }
  }

  return (
    <div class="tm-layers">
      <Problem text={rows.problem} />
      {rows.ready && !rows.stale && rows.total === 0 && (
        <p class="tm-empty">
          No call in {unit} {view.step} matches the filter.
        </p>
      )}
      <TreeList<Line>
        label="Layers"
        rows={rows}
        scroller={scroller}
        jump={jump}
        isSelected={(line) => line.kind !== "fold" && line.call === selected}
        onVisit={onVisit}
        onOpen={navigation.setOpen}
        draw={(line) =>
          line.kind === "gap" ? (
            <span class="tm-label tm-fold">{line.label}</span>
          ) : (
            draw(line as Drawn)
          )
        }
      />
    </div>
  );
}
