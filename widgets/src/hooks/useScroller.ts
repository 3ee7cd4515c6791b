import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { clamp } from "../format";

const ROW_HEIGHT = 22;
const SPARE_ROWS = 6;
const MOST_VISIBLE_ROWS = 32;
// Browsers cut off taller elements, so beyond this a pixel of scrolling moves the rows further.
const TALLEST = 8_000_000;

/** Which rows of a long list are in sight. A header of one row may stick above them. */
export function useScroller({ header = false, firstRow = 0 }) {
  const ref = useRef<HTMLDivElement>(null);
  const length = useRef(0);
  const [position, setPosition] = useState({ row: firstRow, pixels: firstRow * ROW_HEIGHT });

  const room = () =>
    Math.max((ref.current?.clientHeight ?? 0) - (header ? ROW_HEIGHT : 0), ROW_HEIGHT);
  const rowsPerPixel = () => {
    const full = length.current * ROW_HEIGHT;
    return (full > TALLEST ? (full - room()) / (TALLEST - room()) : 1) / ROW_HEIGHT;
  };
  const onScroll = () => {
    const pixels = ref.current?.scrollTop ?? 0;
    setPosition({ row: pixels * rowsPerPixel(), pixels });
  };
  // A list that is put on the page, or put back, starts at the top without any scroll event.
  const restore = useRef(() => {});
  restore.current = () => {
    if (!ref.current?.clientHeight) return;
    ref.current.scrollTop ||= position.pixels;
    onScroll();
  };
  useLayoutEffect(() => {
    const observer = new ResizeObserver(() => requestAnimationFrame(() => restore.current()));
    if (ref.current) observer.observe(ref.current);
    return () => observer.disconnect();
  }, []);

  const start = Math.max(0, Math.floor(position.row) - SPARE_ROWS);
  const stop = Math.floor(position.row) + MOST_VISIBLE_ROWS;

  return {
    ref,
    onScroll,
    /** Where the rows are compressed, the wheel is slowed to match, so that it skips none. */
    onWheel(event: WheelEvent) {
      const compression = rowsPerPixel() * ROW_HEIGHT;
      if (!ref.current || length.current * ROW_HEIGHT <= TALLEST) return;
      if (event.ctrlKey || event.shiftKey || Math.abs(event.deltaX) >= Math.abs(event.deltaY))
        return;
      const before = ref.current.scrollTop;
      ref.current.scrollTop +=
        Math.sign(event.deltaY) * Math.ceil(Math.abs(event.deltaY) / compression);
      if (ref.current.scrollTop !== before) event.preventDefault();
    },
    start,
    stop,
    firstInSight: Math.ceil(position.row),
    /** The rows to draw of `total`, and the empty space before and after them. */
    layout(total: number) {
      length.current = total;
      const height = Math.min(total * ROW_HEIGHT, TALLEST);
      const top = position.pixels - (position.row - start) * ROW_HEIGHT;
      const drawn = clamp(total - start, 0, stop - start);
      const before = clamp(top, 0, height - drawn * ROW_HEIGHT);
      const positions = Array.from({ length: drawn }, (_, n) => start + n);
      return { positions, before, after: height - before - drawn * ROW_HEIGHT };
    },
    /** Scroll no further than it takes to show `row`; if `roomy`, put it in the middle. */
    bringIntoView(row: number, roomy = false) {
      if (!ref.current) return;
      const [top, visible] = [ref.current.scrollTop * rowsPerPixel(), room() / ROW_HEIGHT];
      if (top <= row && row + (roomy ? 3 : 1) <= top + visible) return;
      const nearest = row < top ? row : row + 1 - visible;
      ref.current.scrollTop = (roomy ? row - Math.floor(visible / 2) : nearest) / rowsPerPixel();
      onScroll();
    },
    rewind() {
      if (ref.current) ref.current.scrollTop = 0;
      onScroll();
    },
  };
}

export type Scroller = ReturnType<typeof useScroller>;
