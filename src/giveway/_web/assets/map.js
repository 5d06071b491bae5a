// This module draws the map of every GPU. It is one canvas, which is fast where thousands of elements are not.

import { addressOfJob } from "./address.js";
import { describeBooking } from "./calendar.js";
import { SERIES_COLOURS, seriesColour } from "./chart.js";
import { byId, createElement, createLink, formatNumber, styled, themeColour, update } from "./show.js";

// A cell is one device: a list of indexes into the scene's jobs, or one of these.
const FREE = -1;
const CLOSED = -2;

const USE_BANDS = [
  { below: 5, colour: "#d6453b", label: "under 5%" },
  { below: 30, colour: "#eda53c", label: "to 30%" },
  { below: 70, colour: "#7fbf8e", label: "to 70%" },
  { below: 101, colour: "#1c8a56", label: "above" },
];
const GREY = "#8793a4";
const FONT = "11px system-ui, sans-serif";
const CELL_SIZES = [28, 22, 16, 12, 9, 7, 5];
const PAPER_WIDTH = 680;
const MAX_HEIGHT = 560;
const MAX_HEIGHT_WITH_LARGE_CELLS = 230;

// The tooltip describes what was last drawn.
let drawnBlocks = [];
let drawnScene = null;
let drawnSize = 0;
// All that the picture depends on, as text. Most answers change only times, which it does not show.
let drawnFrom = null;
// This is the node's name and the index of the cell that a key or a tap has chosen, if any.
let chosen = null;

// The largest teams get colours of their own, given out by name so that they do not swap.
function colourSchemeBy(scene, key) {
  const gpus = new Map();
  for (const job of scene.jobs) gpus.set(job[key], (gpus.get(job[key]) ?? 0) + job.gpus);
  const largest = [...gpus.keys()].sort((a, b) => gpus.get(b) - gpus.get(a)).slice(0, SERIES_COLOURS);
  const teams = scene.teams.length <= SERIES_COLOURS ? scene.teams.map((team) => team.name) : largest;
  const names = (key === "tier" ? scene.tiers : teams.sort()).slice(0, SERIES_COLOURS);
  const colours = new Map(names.map((name, index) => [name, themeColour(seriesColour(index))]));
  const legend = names.filter((name) => gpus.has(name)).map((name) => [colours.get(name), `${name} ${formatNumber(gpus.get(name))}`]);
  const others = [...gpus.keys()].filter((name) => !colours.has(name));
  if (others.length) legend.push([GREY, others.length === 1 ? others[0] : `${others.length} others`]);
  return { colour: (job) => colours.get(job[key]) ?? GREY, legend };
}

const USE_COLOUR_SCHEME = {
  colour: (job) => (job.use === null ? GREY : USE_BANDS.find((band) => job.use < band.below).colour),
  legend: [...USE_BANDS.map((band) => [band.colour, band.label]), [GREY, "unknown"]],
};

// Place one block of cells for each node, in rows that wrap.
function layOut(nodes, mapWidth, size) {
  const hasNames = size >= 16;
  const pitch = size + (size >= 10 ? 2 : 1);
  const gap = hasNames ? 14 : Math.max(3, size - 2);
  const labelHeight = hasNames ? 16 : 0;
  const maxColumns = Math.max(1, Math.floor(mapWidth / pitch));
  const blocks = [];
  let x = 0;
  let y = 0;
  let bottom = 0;
  for (const [name, model, cells, marks] of nodes) {
    const columns = Math.min(cells.length, maxColumns);
    const width = Math.max(columns * pitch, hasNames ? 70 : 0);
    const height = Math.ceil(cells.length / columns) * pitch;
    if (x && x + width > mapWidth) {
      x = 0;
      y = bottom + (hasNames ? 8 : 2);
    }
    blocks.push({ name, model, cells, marks, x, y: y + labelHeight, columns, width, height, pitch });
    bottom = Math.max(bottom, y + labelHeight + height);
    x += width + gap;
  }
  return { blocks, size, hasNames, height: bottom };
}

function cornerOf(block, index) {
  return { x: block.x + (index % block.columns) * block.pitch, y: block.y + Math.floor(index / block.columns) * block.pitch };
}

function largestLayoutThatFits(nodes, mapWidth) {
  let layout;
  for (const size of CELL_SIZES) {
    layout = layOut(nodes, mapWidth, size);
    if (layout.height <= (size > 16 ? MAX_HEIGHT_WITH_LARGE_CELLS : MAX_HEIGHT)) break;
  }
  return layout;
}

// Each kind of mark has a shape of its own, which is drawn in a square of side 1.
const MARKS = {
  reserved: { label: "reserved now", colour: "--ink", path: "M0 0H1V1H0Z M.14 .14V.86H.86V.14Z" },
  maintenance: { label: "in maintenance", colour: "--red", path: "M0 0H.16L1 .84V1H.84L0 .16Z M1 0V.16L.16 1H0V.84L.84 0Z" },
  soonReserved: { label: "reserved within a day", colour: "--ink", path: "M.55 0H1V.45Z" },
  soonMaintenance: { label: "maintenance within a day", colour: "--red", path: "M0 .55V1H.45Z" },
};

function markOf(booking) {
  if (booking.has_begun) return booking.team ? MARKS.reserved : MARKS.maintenance;
  return booking.team ? MARKS.soonReserved : MARKS.soonMaintenance;
}

// Return a function that draws a mark on a cell.
function markPainter(context, mark, size) {
  const path = new Path2D();
  path.addPath(new Path2D(mark.path), new DOMMatrix().scale(size));
  const colour = themeColour(mark.colour);
  return (x, y) => {
    context.translate(x, y);
    context.fillStyle = colour;
    context.fill(path);
    context.translate(-x, -y);
  };
}

function markLegendItem(mark) {
  const swatch = Object.assign(createElement("canvas"), { width: 40, height: 40 });
  markPainter(swatch.getContext("2d"), mark, 40)(0, 0);
  return createElement("li", "", swatch, mark.label);
}

export function drawMap(scene, key, isForPaper) {
  const canvas = byId("map");
  const width = isForPaper ? PAPER_WIDTH : canvas.clientWidth;
  const { colour, legend } = key === "use" ? USE_COLOUR_SCHEME : colourSchemeBy(scene, key);
  const jobColours = scene.jobs.map(colour);
  const [free, closed, soft, background] = ["--free", "--ink", "--soft", "--card"].map(themeColour);
  const marks = scene.calendar.map(markOf);
  const source = JSON.stringify([scene.nodes, jobColours, scene.jobs.map((job) => Boolean(job.idle)), marks, legend, scene.held, scene.gpus, free, width, devicePixelRatio]);
  drawnScene = scene;
  if (source === drawnFrom) return showChosen();
  drawnFrom = source;

  const layout = largestLayoutThatFits(scene.nodes, width);
  const { size } = layout;
  canvas.width = width * devicePixelRatio;
  canvas.height = layout.height * devicePixelRatio;
  canvas.setAttribute("aria-label", `${formatNumber(scene.held)} of ${formatNumber(scene.gpus)} GPUs are held. The arrow keys go from GPU to GPU, and Enter opens a job.`);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = FONT;

  // A device that jobs share has a stripe for each, and one with an idle job is hollow.
  const drawCell = (cell, x, y) => {
    if (!Array.isArray(cell)) {
      context.fillStyle = cell === FREE ? free : closed;
      context.fillRect(x, y, size, size);
      return;
    }
    cell.forEach((job, stripe) => {
      context.fillStyle = jobColours[job];
      context.fillRect(x, y + (size * stripe) / cell.length, size, size / cell.length);
    });
    if (cell.some((job) => scene.jobs[job].idle)) {
      context.fillStyle = background;
      context.fillRect(x + size / 4, y + size / 4, size / 2, size / 2);
    }
  };
  const painters = new Map();
  const drawMark = (mark, x, y) => {
    if (!painters.has(mark)) painters.set(mark, markPainter(context, mark, size));
    painters.get(mark)(x, y);
  };
  for (const block of layout.blocks) {
    if (layout.hasNames) {
      context.fillStyle = soft;
      context.fillText(shortened(context, block.name, block.width), block.x, block.y - 4);
    }
    block.cells.forEach((cell, index) => {
      const { x, y } = cornerOf(block, index);
      drawCell(cell, x, y);
      if (index in block.marks) drawMark(marks[block.marks[index]], x, y);
    });
  }
  drawnBlocks = layout.blocks;
  drawnSize = size;
  showChosen();

  const entries = [...legend, [free, "free"]];
  if (scene.nodes.some(([, , cells]) => cells.includes(CLOSED))) entries.push([closed, "drained or failed"]);
  const items = entries.map(([fill, label]) => legendItem({ background: fill }, label));
  if (scene.idle) items.push(legendItem({ border: `3px solid ${GREY}` }, "hollow: flagged as idle"));
  items.push(...Object.values(MARKS).filter((mark) => painters.has(mark)).map(markLegendItem));
  byId("legend").replaceChildren(...items);
}

function legendItem(swatchStyle, label) {
  return createElement("li", "", styled(createElement("i"), swatchStyle), label);
}

// Cut a name from its start, since nodes' names differ at their ends.
function shortened(context, name, width) {
  let end = name;
  while (end.length > 2 && context.measureText(end === name ? name : `…${end}`).width > width) end = end.slice(1);
  return end === name ? name : `…${end}`;
}

function describeCell(block, position) {
  const cell = block.cells[position];
  const booking = drawnScene.calendar[block.marks[position]];
  const lines = [createElement("b", "", `${block.name}, ${block.model || "GPU"}, ${position + 1} of ${block.cells.length}`)];
  if (booking) lines.push(createElement("p", "", describeBooking(booking)));
  if (!Array.isArray(cell)) return [...lines, cell === CLOSED ? "drained or failed" : booking?.has_begun ? "empty" : "free"];
  for (const job of cell.map((index) => drawnScene.jobs[index])) {
    const use = job.use === null ? "use unknown" : `${job.use}% busy`;
    lines.push(createElement("p", "", createLink(addressOfJob(job.id), `Job ${job.name}`), `: ${job.user}, team ${job.team}, ${job.tier}; ${use}; ${job.idle ?? job.note}`));
  }
  return lines;
}

function findCell(x, y) {
  const block = drawnBlocks.find((block) =>
    x >= block.x && x < block.x + block.columns * block.pitch && y >= block.y && y < block.y + block.height);
  if (!block) return null;
  const row = Math.floor((y - block.y) / block.pitch);
  const column = Math.floor((x - block.x) / block.pitch);
  const index = row * block.columns + column;
  return index < block.cells.length ? { block, index } : null;
}

function chosenCell() {
  const block = drawnBlocks.find(({ name }) => name === chosen?.node);
  return block && { block, index: Math.min(chosen.index, block.cells.length - 1) };
}

function showChosen() {
  const target = chosenCell();
  byId("map-cursor").hidden = !target;
  if (!target) return update(byId("map-detail"), createElement("p", "soft", "Choose a GPU, by a tap or with the arrow keys, to see its jobs."));
  const { x, y } = cornerOf(target.block, target.index);
  styled(byId("map-cursor"), { left: `${x}px`, top: `${y}px`, width: `${drawnSize}px`, height: `${drawnSize}px` });
  update(byId("map-detail"), ...describeCell(target.block, target.index));
}

function choose(target) {
  chosen = target && { node: target.block.name, index: target.index };
  showChosen();
}

// Left and right go through the GPUs in order. Up and down go to the nearest node in the next row.
function cellAfterKey(key) {
  const first = { block: drawnBlocks[0], index: 0 };
  const lastOf = (block) => ({ block, index: block.cells.length - 1 });
  const present = chosenCell();
  if (key === "End") return lastOf(drawnBlocks.at(-1));
  if (key === "Home" || !present) return first;
  const { block, index } = present;
  const place = drawnBlocks.indexOf(block);
  if (key === "ArrowLeft") return index ? { block, index: index - 1 } : place ? lastOf(drawnBlocks[place - 1]) : present;
  if (key === "ArrowRight") {
    if (index + 1 < block.cells.length) return { block, index: index + 1 };
    return drawnBlocks[place + 1] ? { block: drawnBlocks[place + 1], index: 0 } : present;
  }
  const row = (key === "ArrowUp" ? drawnBlocks.findLast(({ y }) => y < block.y) : drawnBlocks.find(({ y }) => y > block.y))?.y;
  const distance = (other) => Math.abs(other.x - block.x);
  const [nearest] = drawnBlocks.filter(({ y }) => y === row).sort((a, b) => distance(a) - distance(b));
  return nearest ? { block: nearest, index } : present;
}

export function listenToMap() {
  const canvas = byId("map");
  const tip = byId("tip");
  drawnBlocks = [];
  drawnFrom = null;
  canvas.addEventListener("pointermove", ({ offsetX, offsetY, clientX, clientY, pointerType }) => {
    const target = pointerType === "mouse" && findCell(offsetX, offsetY);
    tip.hidden = !target;
    if (!target) return;
    tip.replaceChildren(...describeCell(target.block, target.index));
    styled(tip, { left: `${Math.max(0, Math.min(clientX + 12, innerWidth - 360))}px`, top: `${clientY + 16}px` });
  });
  canvas.addEventListener("pointerleave", () => { tip.hidden = true; });
  canvas.addEventListener("click", ({ offsetX, offsetY }) => choose(findCell(offsetX, offsetY)));
  canvas.addEventListener("keydown", (event) => {
    if (event.key === "Enter") byId("map-detail").querySelector("a")?.click();
    if (!/^(Arrow|Home|End)/.test(event.key) || event.altKey || !drawnBlocks.length) return;
    event.preventDefault();
    choose(cellAfterKey(event.key));
    byId("map-cursor").scrollIntoView({ block: "nearest" });
  });
}
