import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clamp, classes } from "../format";
import type { Jump } from "../hooks/useNavigation";
import type { Rows } from "../hooks/usePages";
import type { Scroller } from "../hooks/useScroller";
import type { TreeNode } from "../protocol";

interface Props<Node> {
  label: string;
  rows: Rows<Node>;
  scroller: Scroller;
  jump: Jump;
  isSelected: (node: Node) => boolean;
  /** The cursor has come to rest on a node, by a key or by a click. */
  onVisit: (node: Node, clicked: boolean) => void;
  onOpen: (node: Node, open: boolean) => void;
  draw: (node: Node) => ComponentChildren;
}

const INDENT = 12;
const PAGE = 15;

/** A tree of any length, of which only the rows in sight exist. It works by keyboard. */
export function TreeList<Node extends TreeNode>(props: Props<Node>) {
  const { rows, scroller, jump, onOpen, onVisit } = props;
  const [prefix] = useState(() => `tm-${Math.random().toString(36).slice(2)}`);
  const [cursor, setCursor] = useState(jump.line);
  const pending = useRef<{ jumped?: Jump; visit?: boolean }>({}).current;
  const { positions, before, after } = scroller.layout(rows.total);

  // Both wait for their rows, and a jump also for the list to be on the page.
  const settle = () => {
    if (rows.stale) return;
    if (pending.jumped !== jump && scroller.ref.current?.clientHeight) {
      pending.jumped = jump;
      setCursor(jump.line);
      scroller.bringIntoView(jump.line, true);
    }
    const node = rows.at(cursor);
    if (pending.visit && node) {
      pending.visit = false;
      onVisit(node, false);
    }
  };
  useLayoutEffect(settle);

  function moveTo(position: number) {
    const target = clamp(position, 0, rows.total - 1);
    pending.visit = target !== cursor;
    setCursor(target);
    scroller.bringIntoView(target);
  }

  function onKeyDown(event: KeyboardEvent) {
    const node = rows.at(cursor);
    const keys: Record<string, () => unknown> = {
      ArrowDown: () => moveTo(cursor + 1),
      ArrowUp: () => moveTo(cursor - 1),
      PageDown: () => moveTo(cursor + PAGE),
      PageUp: () => moveTo(cursor - PAGE),
      Home: () => moveTo(0),
      End: () => moveTo(rows.total - 1),
      ArrowRight: () =>
        node?.expandable && (node.expanded ? moveTo(cursor + 1) : onOpen(node, true)),
      ArrowLeft: () =>
        node && (node.expanded ? onOpen(node, false) : node.parent >= 0 && moveTo(node.parent)),
      Enter: () => node && activate(node),
      " ": () => node && activate(node),
    };
    const action = keys[event.key];
    if (!action || event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  function activate(node: Node) {
    onVisit(node, false);
    if (node.expandable) onOpen(node, !node.expanded);
  }

  function onClick(event: MouseEvent, node: Node, position: number) {
    setCursor(position);
    if (node.expandable && (event.target as Element).closest(".tm-twisty")) {
      onOpen(node, !node.expanded);
    } else onVisit(node, true);
  }

  return (
    <div
      class={classes("tm-tree", rows.stale && "tm-stale")}
      role="tree"
      aria-label={props.label}
      aria-busy={rows.stale}
      aria-activedescendant={positions.includes(cursor) ? `${prefix}-${cursor}` : undefined}
      tabIndex={0}
      ref={scroller.ref}
      onScroll={scroller.onScroll}
      onWheel={scroller.onWheel}
      onKeyDown={onKeyDown}
    >
      <div style={{ height: `${before}px` }} />
      {positions.map((position) => {
        const node = rows.at(position);
        if (!node) return <div class="tm-line" key={position} />;
        return (
          // biome-ignore lint/a11y: the tree holds the focus and handles the keys
          <div
            class={classes("tm-line", position === cursor && "tm-cursor")}
            style={{ paddingLeft: `${Math.min(node.depth, 16) * INDENT + 2}px` }}
            role="treeitem"
            id={`${prefix}-${position}`}
            key={position}
            aria-level={node.depth + 1}
            aria-expanded={node.expandable ? node.expanded : undefined}
            aria-selected={props.isSelected(node)}
            onClick={(event) => onClick(event, node, position)}
          >
            <span class="tm-twisty" />
            {props.draw(node)}
          </div>
        );
      })}
      <div style={{ height: `${after}px` }} />
    </div>
  );
}
