import { isWhole, type Slicing, whole, zoomed } from "./slice";

export function ZoomButtons({ shape, slice, onChange }: Slicing) {
  const zoom = (factor: number) => onChange(zoomed(slice, shape, factor));
  return (
    <span class="tm-actions">
      <button
        type="button"
        aria-label="Zoom in"
        title="Zoom in, or drag over the map"
        onClick={() => zoom(0.5)}
      >
        +
      </button>
      <button
        type="button"
        aria-label="Zoom out"
        aria-disabled={isWhole(slice, shape)}
        onClick={() => zoom(2)}
      >
        −
      </button>
      <button
        type="button"
        aria-disabled={isWhole(slice, shape)}
        onClick={() => onChange(whole(slice, shape))}
      >
        Whole
      </button>
    </span>
  );
}
