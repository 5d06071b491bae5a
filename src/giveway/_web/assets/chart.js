// This module charts the GPUs allocated and used over time.
// It draws steps, since each point is the mean of a quarter of an hour.

import { byId, formatNumber } from "./show.js";

const MARGIN = { left: 44, top: 8, bottom: 20 };
const DAY = 86400;
// These are indexes into a point of the series, which starts with its time.
const HELD = 1;
const MEASURED = 2;
const USED = 3;

function svgElement(tag, attributes, text = "") {
  const element = document.createElementNS(byId("chart").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

export function drawChart(history, scene, period) {
  const chart = byId("chart");
  const { width, height } = chart.getBoundingClientRect();
  const until = scene.now;
  const since = until - period;
  const points = history.series.filter(([at]) => at + history.step > since);
  const maxGpus = Math.max(scene.gpus, ...points.map((point) => point[HELD])) || 1;
  const x = (at) => MARGIN.left + ((Math.min(Math.max(at, since), until) - since) / period) * (width - MARGIN.left);
  const y = (gpus) => MARGIN.top + (1 - gpus / maxGpus) * (height - MARGIN.top - MARGIN.bottom);

  const area = (column, className) => {
    const steps = points.map((point) => {
      const [at] = point;
      return `M${x(at)} ${y(0)}V${y(point[column])}H${x(at + history.step) + 0.5}V${y(0)}Z`;
    });
    return svgElement("path", { class: className, d: steps.join("") });
  };
  const gridLine = (gpus, className = "") => [
    svgElement("line", { class: className, x1: MARGIN.left, x2: width, y1: y(gpus), y2: y(gpus) }),
    svgElement("text", { x: MARGIN.left - 7, y: y(gpus) + 4, "text-anchor": "end" }, formatNumber(gpus)),
  ];

  // Ticks fall on round local times.
  const tickInterval = period > DAY ? DAY : period / 6;
  const tickFormat = period > DAY ? { weekday: "short" } : { timeStyle: "short" };
  const zoneOffset = new Date().getTimezoneOffset() * 60;
  const firstTick = Math.ceil((since - zoneOffset) / tickInterval) * tickInterval + zoneOffset;
  const ticks = [];
  for (let at = firstTick; x(at) < width - 22; at += tickInterval) {
    const label = new Date(at * 1000).toLocaleString("en-GB", tickFormat);
    ticks.push(svgElement("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, label));
  }

  // Each area covers the one before, so what shows of HELD is the part that is not measured.
  chart.replaceChildren(
    ...gridLine(0), ...gridLine(scene.gpus / 2),
    area(HELD, "unmeasured"), area(MEASURED, "allocated"), area(USED, "used"),
    ...gridLine(scene.gpus, "capacity"), ...ticks,
  );
}
