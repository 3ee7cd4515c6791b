import type { Colours } from "./colours";
import type { Tile } from "./tile";

const MOST_RINGS = 60;
const RING_RADIUS = 8;

export function paint(
  canvas: HTMLCanvasElement,
  tile: Tile,
  colours: Colours,
  width: number,
  height: number,
): void {
  const density = window.devicePixelRatio || 1;
  canvas.width = Math.round(width * density);
  canvas.height = Math.round(height * density);
  const context = canvas.getContext("2d");
  if (!context) return;
  context.scale(density, density);
  context.imageSmoothingEnabled = false;
  context.drawImage(pixelsOf(tile, colours), 0, 0, width, height);
  const size = { width: width / tile.width, height: height / tile.height };
  const centre = (cell: number): [number, number] => [
    ((cell % tile.width) + 0.5) * size.width,
    (Math.floor(cell / tile.width) + 0.5) * size.height,
  ];
  if (size.width >= 30 && size.height >= 14) write(context, tile, colours, centre, size.width);
  else if (Math.min(size.width, size.height) < 8) ring(context, tile, colours, centre);
}

type Centre = (cell: number) => [number, number];

function pixelsOf(tile: Tile, colours: Colours): HTMLCanvasElement {
  const image = new ImageData(tile.width, tile.height);
  tile.values.forEach((value, cell) => {
    const { r, g, b } = colours.of(value);
    image.data.set([r, g, b, 255], 4 * cell);
  });
  const canvas = document.createElement("canvas");
  canvas.width = tile.width;
  canvas.height = tile.height;
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

function write(
  context: CanvasRenderingContext2D,
  tile: Tile,
  colours: Colours,
  centre: Centre,
  room: number,
): void {
  context.font = "11px system-ui, sans-serif";
  context.textAlign = "center";
  context.textBaseline = "middle";
  const texts = Array.from(tile.values, (_, cell) => tile.cellText(cell));
  if (texts.some((text) => context.measureText(text).width > room - 2)) return;
  tile.values.forEach((value, cell) => {
    const { r, g, b } = colours.of(value);
    context.fillStyle = 0.3 * r + 0.59 * g + 0.11 * b > 125 ? "#111" : "#fff";
    context.fillText(texts[cell] ?? "", ...centre(cell));
  });
}

/** A few NaN or Inf in small cells are easy to miss, so they are circled. */
function ring(context: CanvasRenderingContext2D, tile: Tile, colours: Colours, centre: Centre) {
  const cells = [...tile.values.keys()].filter((cell) => !Number.isFinite(tile.values[cell]));
  if (cells.length > MOST_RINGS) return;
  for (const cell of cells) {
    context.beginPath();
    context.arc(...centre(cell), RING_RADIUS, 0, 2 * Math.PI);
    context.lineWidth = 7;
    context.strokeStyle = "#fff";
    context.stroke();
    context.lineWidth = 3;
    context.strokeStyle = String(colours.of(tile.values[cell] as number));
    context.stroke();
  }
}
