import { useLayoutEffect, useState } from "preact/hooks";
import { clamp } from "../format";
import type { Scroller } from "./useScroller";

const HEADER = -1;
const PAGE = 12;

/**
 * Tab stops at one heading and at the buttons of one row, however long the table is. The arrow
 * keys go to the others. Returns the properties of the element that scrolls.
 */
export function useTableKeys(scroller: Scroller, total: number) {
  const [cursor] = useState({ row: 0, button: 0, heading: 0, isMoving: false });
  const buttonsOf = (row: number) => [
    ...(scroller.ref.current?.querySelectorAll<HTMLElement>(
      `tr[aria-rowindex="${row + 2}"] button`,
    ) ?? []),
  ];

  // The cells' buttons come from the columns, and the row to go to may still be on its way.
  function settle() {
    const list = scroller.ref.current;
    if (!list) return;
    const [headings, own] = [buttonsOf(HEADER), buttonsOf(Math.max(cursor.row, 0))];
    const row = own.length ? own : buttonsOf(scroller.firstInSight);
    const stops = [headings[cursor.heading] ?? headings[0], ...row];
    for (const button of list.querySelectorAll("button")) {
      button.tabIndex = stops.includes(button) ? 0 : -1;
    }
    list.tabIndex = row.length || !total ? -1 : 0;
    const target = cursor.row === HEADER ? stops[0] : (own[cursor.button] ?? own.at(-1));
    if (!cursor.isMoving || !target) return;
    cursor.isMoving = false;
    if (list.matches(":focus-within")) target.focus();
  }
  useLayoutEffect(settle);

  function moveTo(row: number) {
    const first = buttonsOf(HEADER).length ? HEADER : 0;
    Object.assign(cursor, { row: clamp(row, first, total - 1), isMoving: true });
    if (cursor.row !== HEADER) scroller.bringIntoView(cursor.row);
    settle();
  }
  function moveAcross(by: number) {
    const next = buttonsOf(cursor.row)[cursor[cursor.row === HEADER ? "heading" : "button"] + by];
    if (next) next.focus();
    // Past the last button, there are still columns to read.
    else scroller.ref.current?.scrollBy({ left: by * 80 });
  }

  return {
    onFocusIn({ target }: FocusEvent) {
      const index = (target as Element).closest("tr")?.getAttribute("aria-rowindex");
      if (!index) return;
      const row = Number(index) - 2;
      const position = buttonsOf(row).indexOf(target as HTMLElement);
      Object.assign(cursor, { row, [row === HEADER ? "heading" : "button"]: position });
      cursor.isMoving = false;
      settle();
    },
    onKeyDown(event: KeyboardEvent) {
      const keys: Record<string, () => void> = {
        ArrowDown: () => moveTo(cursor.row + 1),
        ArrowUp: () => moveTo(cursor.row - 1),
        PageDown: () => moveTo(cursor.row + PAGE),
        PageUp: () => moveTo(Math.max(cursor.row - PAGE, 0)),
        Home: () => moveTo(0),
        End: () => moveTo(total - 1),
        ArrowLeft: () => moveAcross(-1),
        ArrowRight: () => moveAcross(1),
      };
      const action = keys[event.key];
      if (!action || event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      event.stopPropagation();
      action();
    },
  };
}
