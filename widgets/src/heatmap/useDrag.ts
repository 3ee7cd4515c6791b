import { useState } from "preact/hooks";
import { clamp } from "../format";

/** A point within an element, as shares of its width and height. */
export interface Spot {
  x: number;
  y: number;
}

const SHORTEST_DRAG = 4;

/** Keeps `spot` under the pointer, and gives the box that it is dragging out. */
export function useDrag(
  spot: Spot | null,
  setSpot: (spot: Spot | null) => void,
  { onDrop, onPick }: { onDrop: (from: Spot, to: Spot) => void; onPick: (spot: Spot) => void },
) {
  const [start, setStart] = useState<{ spot: Spot; x: number; y: number } | null>(null);
  const handlers = {
    onPointerDown(event: PointerEvent) {
      if (event.button !== 0) return;
      (event.currentTarget as Element).setPointerCapture(event.pointerId);
      setStart({ spot: spotOf(event), x: event.clientX, y: event.clientY });
    },
    onPointerMove: (event: PointerEvent) => setSpot(spotOf(event)),
    onPointerLeave: () => setSpot(null),
    onPointerCancel: () => setStart(null),
    onPointerUp(event: PointerEvent) {
      if (start && Math.hypot(event.clientX - start.x, event.clientY - start.y) >= SHORTEST_DRAG) {
        onDrop(start.spot, spotOf(event));
      } else if (start) onPick(start.spot);
      setStart(null);
    },
  };
  return { box: start && spot && ([start.spot, spot] as const), handlers };
}

export function spotOf(event: PointerEvent): Spot {
  const { left, top, width, height } = (event.currentTarget as Element).getBoundingClientRect();
  return {
    x: clamp((event.clientX - left) / width, 0, 1),
    y: clamp((event.clientY - top) / height, 0, 1),
  };
}
