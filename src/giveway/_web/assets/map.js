// The map of every GPU. It is one canvas, which stays quick where thousands of elements would not.

import { byId, figure, make, styled, themed } from "./show.js";

const FREE = -1;
const PALETTE = ["#2f6fdb", "#e08a1e", "#1f9d74", "#9a5fd0", "#d9578f", "#1aa5bf", "#8a9a2b", "#a5693f", "#5b6bd6", "#c9a227"];
const USES = [[5, "#d6453b", "under 5%"], [30, "#eda53c", "to 30%"], [70, "#7fbf8e", "to 70%"], [101, "#1c8a56", "above"]];
const GREY = "#8793a4";
const FONT = "11px system-ui, sans-serif";
const TALLEST = 560;

let placed = [];
let shown = null;

// The largest get colours of their own, given out by name so that they do not swap.
function coloursOf(scene, key) {
  const gpus = new Map();
  for (const job of scene.jobs) gpus.set(job[key], (gpus.get(job[key]) ?? 0) + job.gpus);
  const largest = [...gpus.keys()].sort((a, b) => gpus.get(b) - gpus.get(a)).slice(0, PALETTE.length);
  const teams = scene.teams.length <= PALETTE.length ? scene.teams.map((team) => team.name) : largest;
  const names = (key === "tier" ? scene.tiers : teams.sort()).slice(0, PALETTE.length);
  const colours = new Map(names.map((name, n) => [name, PALETTE[n]]));
  const legend = names.filter((name) => gpus.has(name)).map((name) => [colours.get(name), `${name} ${figure(gpus.get(name))}`]);
  const others = [...gpus.keys()].filter((name) => !colours.has(name));
  if (others.length) legend.push([GREY, others.length === 1 ? others[0] : `${others.length} others`]);
  return { colour: (job) => colours.get(job[key]) ?? GREY, legend };
}

const BY_USE = {
  colour: (job) => (job.use === null ? GREY : USES.find(([below]) => job.use < below)[1]),
  legend: [...USES.map(([, colour, words]) => [colour, words]), [GREY, "unknown"]],
};

function layOut(nodes, width, size) {
  const named = size >= 16, pitch = size + (size >= 10 ? 2 : 1), gap = named ? 14 : Math.max(3, size - 2);
  const across = Math.max(1, Math.floor(width / pitch)), label = named ? 16 : 0;
  const blocks = [];
  let x = 0, y = 0, bottom = 0;
  for (const [name, model, cells] of nodes) {
    const columns = Math.min(cells.length, across), wide = Math.max(columns * pitch, named ? 70 : 0);
    if (x && x + wide > width) [x, y] = [0, bottom + (named ? 8 : 2)];
    const tall = Math.ceil(cells.length / columns) * pitch;
    blocks.push({ name, model, cells, x, y: y + label, columns, wide, tall, pitch });
    bottom = Math.max(bottom, y + label + tall);
    x += wide + gap;
  }
  return { blocks, size, named, height: bottom };
}

export function drawMap(scene, key) {
  const canvas = byId("map"), width = canvas.clientWidth;
  let layout;
  for (const size of [28, 22, 16, 12, 9, 7, 5]) {
    layout = layOut(scene.nodes, width, size);
    if (layout.height <= (size > 16 ? 230 : TALLEST)) break;
  }
  const { colour, legend } = key === "use" ? BY_USE : coloursOf(scene, key);
  const [free, closed, soft, card] = ["--free", "--ink", "--soft", "--card"].map(themed);
  const colours = scene.jobs.map(colour), { size } = layout;
  canvas.width = width * devicePixelRatio;
  canvas.height = layout.height * devicePixelRatio;
  canvas.style.height = `${layout.height}px`;
  canvas.setAttribute("aria-label", `${figure(scene.held)} of ${figure(scene.gpus)} GPUs are held`);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = FONT;
  for (const block of layout.blocks) {
    if (layout.named) {
      pen.fillStyle = soft;
      pen.fillText(shortened(pen, block.name, block.wide), block.x, block.y - 4);
    }
    block.cells.forEach((cell, n) => {
      const x = block.x + (n % block.columns) * block.pitch, y = block.y + Math.floor(n / block.columns) * block.pitch;
      const fills = Array.isArray(cell) ? cell.map((job) => colours[job]) : [cell === FREE ? free : closed];
      fills.forEach((fill, part) => {
        pen.fillStyle = fill;
        pen.fillRect(x, y + (size * part) / fills.length, size, size / fills.length);
      });
      if (Array.isArray(cell) && cell.some((job) => scene.jobs[job].idle)) {
        pen.fillStyle = card;
        pen.fillRect(x + size / 4, y + size / 4, size / 2, size / 2);
      }
    });
  }
  [placed, shown] = [layout.blocks, scene];
  const anyClosed = scene.nodes.some(([, , cells]) => cells.some((cell) => cell < FREE));
  const entries = [...legend, [free, "free"], ...(anyClosed ? [[closed, "drained or failed"]] : [])];
  byId("legend").replaceChildren(
    ...entries.map(([background, words]) => make("span", "", styled(make("i"), { background }), words)),
    ...(scene.idle ? [make("span", "", styled(make("i"), { border: `3px solid ${GREY}` }), "hollow: flagged as idle")] : []),
  );
}

// Nodes' names differ at their ends.
function shortened(pen, name, width) {
  let end = name;
  while (end.length > 2 && pen.measureText(end === name ? name : `…${end}`).width > width) end = end.slice(1);
  return end === name ? name : `…${end}`;
}

function describe(block, number) {
  const cell = block.cells[number], lines = [make("b", "", `${block.name}, ${block.model || "GPU"}`)];
  if (!Array.isArray(cell)) return [...lines, cell === FREE ? "free" : "drained or failed"];
  for (const job of cell.map((each) => shown.jobs[each])) {
    const use = job.use === null ? "use unknown" : `${job.use}% busy`;
    lines.push(make("p", "", `Job ${job.name}: ${job.user}, team ${job.team}, ${job.tier}; ${use}; ${job.idle ?? job.note}`));
  }
  return lines;
}

byId("map").addEventListener("pointermove", ({ offsetX, offsetY, clientX, clientY }) => {
  const tip = byId("tip");
  const block = placed.find((b) => offsetX >= b.x && offsetX < b.x + b.columns * b.pitch && offsetY >= b.y && offsetY < b.y + b.tall);
  const number = block && Math.floor((offsetY - block.y) / block.pitch) * block.columns + Math.floor((offsetX - block.x) / block.pitch);
  tip.hidden = !block || number >= block.cells.length;
  if (tip.hidden) return;
  tip.replaceChildren(...describe(block, number));
  styled(tip, { left: `${Math.max(0, Math.min(clientX + 12, innerWidth - 360))}px`, top: `${clientY + 16}px` });
});
byId("map").addEventListener("pointerleave", () => { byId("tip").hidden = true; });
