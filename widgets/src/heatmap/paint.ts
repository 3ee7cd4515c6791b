import type { RGBColor } from "d3-color";
import { type Colours, MASKED } from "./colours";
import type { Size } from "./geometry";
import type { Tile } from "./tile";

const MOST_RINGS = 60;
const RING_RADIUS = 8;

export function paint(
  canvas: HTMLCanvasElement,
  tile: Tile,
  plane: number,
  colours: Colours,
  { width, height }: Size,
): void {
  const density = window.devicePixelRatio || 1;
  canvas.width = Math.round(width * density);
  canvas.height = Math.round(height * density);
  const context = canvas.getContext("2d");
  if (!context) return;
  const across = tile.columns.cells;
  const size = { width: width / across, height: height / tile.rows.cells };
  const cells: Cells = {
    tile,
    plane,
    colourOf(cell) {
      const value = tile.value(cell, plane);
      if (tile.isMasked(value, plane)) return MASKED;
      if (tile.query.colour === null) return colours.of(value);
      return colours.mix([value, tile.value(cell, 1), tile.value(cell, 2)]);
    },
    centreOf: (cell) => [
      ((cell % across) + 0.5) * size.width,
      (Math.floor(cell / across) + 0.5) * size.height,
    ],
  };
  context.scale(density, density);
  context.imageSmoothingEnabled = false;
  context.drawImage(pixelsOf(cells), 0, 0, width, height);
  if (Math.min(size.width, size.height) < 8) ring(context, cells);
  else if (size.width >= 22 && size.height >= 14 && tile.query.colour === null) {
    write(context, cells, size.width);
  }
}

interface Cells {
  tile: Tile;
  plane: number;
  colourOf: (cell: number) => RGBColor;
  centreOf: (cell: number) => [number, number];
}

function pixelsOf({ tile, colourOf }: Cells): HTMLCanvasElement {
  const image = new ImageData(tile.columns.cells, tile.rows.cells);
  for (let cell = 0; cell < tile.size; cell++) {
    const { r, g, b } = colourOf(cell);
    image.data.set([r, g, b, 255], 4 * cell);
  }
  const canvas = document.createElement("canvas");
  canvas.width = image.width;
  canvas.height = image.height;
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

/** All the numbers or none, in the longest form that fits. */
function write(context: CanvasRenderingContext2D, cells: Cells, room: number): void {
  const { tile, plane, colourOf, centreOf } = cells;
  context.font = "10px system-ui, sans-serif";
  context.textAlign = "center";
  context.textBaseline = "middle";
  const texts = [false, true]
    .map((short) => Array.from({ length: tile.size }, (_, n) => tile.cellText(n, plane, short)))
    .find((all) => all.every((text) => context.measureText(text).width <= room - 2));
  texts?.forEach((text, cell) => {
    const { r, g, b } = colourOf(cell);
    context.fillStyle = 0.3 * r + 0.59 * g + 0.11 * b > 125 ? "#111" : "#fff";
    context.fillText(text, ...centreOf(cell));
  });
}

/** A few NaN or Inf in small cells are easy to miss, so they are circled. */
function ring(context: CanvasRenderingContext2D, { tile, plane, colourOf, centreOf }: Cells) {
  const planes = tile.query.colour === null ? [plane] : [0, 1, 2];
  const isFault = (value: number) => !Number.isFinite(value) && !tile.isMasked(value, plane);
  const cells = [...Array(tile.size).keys()].filter((cell) =>
    planes.some((one) => isFault(tile.value(cell, one))),
  );
  if (cells.length > MOST_RINGS) return;
  for (const cell of cells) {
    context.beginPath();
    context.arc(...centreOf(cell), RING_RADIUS, 0, 2 * Math.PI);
    context.lineWidth = 7;
    context.strokeStyle = "#fff";
    context.stroke();
    context.lineWidth = 3;
    context.strokeStyle = String(colourOf(cell));
    context.stroke();
  }
}
