// GPUs allocated and used over time, as steps, since each point is a quarter of an hour's mean.

import { byId, figure } from "./show.js";

const [LEFT, TOP, BOTTOM] = [44, 8, 20];

function shape(tag, attributes, text = "") {
  const element = document.createElementNS(byId("chart").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

export function drawChart(history, scene, period) {
  const chart = byId("chart"), { width, height } = chart.getBoundingClientRect();
  const until = scene.now, since = until - period;
  const points = history.series.filter(([at]) => at + history.step > since);
  const most = Math.max(scene.gpus, ...points.map(([, held]) => held)) || 1;
  const x = (at) => LEFT + ((Math.min(Math.max(at, since), until) - since) / period) * (width - LEFT);
  const y = (gpus) => TOP + (1 - gpus / most) * (height - TOP - BOTTOM);
  const area = (column, name) => {
    const steps = points.map((point) => `M${x(point[0])} ${y(0)}V${y(point[column])}H${x(point[0] + history.step) + 0.5}V${y(0)}Z`);
    return shape("path", { class: name, d: steps.join("") });
  };
  const level = (gpus, name = "") => [
    shape("line", { class: name, x1: LEFT, x2: width, y1: y(gpus), y2: y(gpus) }),
    shape("text", { x: LEFT - 7, y: y(gpus) + 4, "text-anchor": "end" }, figure(gpus)),
  ];
  const [every, form] = period > 86400 ? [86400, { weekday: "short" }] : [period / 6, { timeStyle: "short" }];
  const offset = new Date().getTimezoneOffset() * 60, times = [];
  for (let at = Math.ceil((since - offset) / every) * every + offset; x(at) < width - 22; at += every) {
    times.push(shape("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, new Date(at * 1000).toLocaleString("en-GB", form)));
  }
  chart.replaceChildren(
    ...level(0), ...level(scene.gpus / 2),
    area(1, "unmeasured"), area(2, "allocated"), area(3, "used"),
    ...level(scene.gpus, "capacity"), ...times,
  );
}
