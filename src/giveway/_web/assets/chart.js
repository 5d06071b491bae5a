// This module is the one way to draw a chart, for the dashboard and for the pages that are whole in one file.
// It needs the global uPlot and chart.css, and imports nothing, so that it can be inlined.
//
// drawChart(element, chart) fills the element, and may be called again with newer figures. A chart is plain JSON:
//
//   title     What it shows. Screen readers say this, and it heads the table. It is not drawn.
//   x         The rising values along the bottom.
//   xUnit     "date" (Unix time, in the viewer's zone), "utc", "duration" (seconds), "percent" or "number" (the default).
//   yUnit     "duration", "percent" (0 to 100) or "number" (the default).
//   xLabel, yLabel   The axes' names.
//   xRange    [from, to], if the x axis is not to be that of the values.
//   inset     The pixels to the left of the plot, if they are not to follow from the labels. RIGHT_MARGIN is to its right.
//   step      If given, each value holds from its x for this long, and is drawn as a step.
//   top       The least height of the y axis, which always starts at 0.
//   height    In pixels.
//   gap       What the table says for a value that is null, in place of "not known". A series may have its own.
//   spans     [{from, to, label, colour}] shade stretches of x, which the legend names.
//   marks     [{at, label}] are upright lines, such as "now".
//   series    [{label, values, kind, colour, stacked}]. A value that is null is not known, and leaves a gap.
//             kind is "line" (the default), "dashed", "area", "hatched", "bars", "points", or "table" for one that is not drawn.
//             colour is a variable of the style sheet, such as "--blue". A stacked series stands on the stacked ones before it.
//             For a scatter plot, leave out x and give each series `points`, as [x, y] or [x, y, name], in place of `values`.

export const SERIES_COLOURS = 10;
export const RIGHT_MARGIN = 20;
const FONT = "12px system-ui, sans-serif";
const AXIS_NAME_SIZE = 20;
const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const LARGE_NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const DURATION_UNITS = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]];
const DURATION_TICKS = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, ...[1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].map((days) => days * 86400)];
const DAY_AND_MONTH = { day: "numeric", month: "short" };
const TIME_OF_DAY = { hour: "2-digit", minute: "2-digit" };

// By its element, each chart's figures and parts.
const shown = new Map();

export const seriesColour = (index) => `--series-${(index % SERIES_COLOURS) + 1}`;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const isDate = (unit) => unit === "date" || unit === "utc";

function formatDate(value, unit, parts) {
  return new Date(value * 1000).toLocaleString("en-GB", { ...parts, timeZone: unit === "utc" ? "UTC" : undefined });
}

function format(value, unit) {
  if (isDate(unit)) return formatDate(value, unit, { ...DAY_AND_MONTH, year: "numeric", ...TIME_OF_DAY });
  if (unit === "percent") return `${Number(value.toFixed(1))}%`;
  if (unit === "duration") {
    const [size, letter] = DURATION_UNITS.find(([seconds]) => Math.abs(value) >= seconds) ?? [1, "s"];
    return `${Number((value / size).toFixed(1))}${letter}`;
  }
  return (Math.abs(value) >= 100 ? LARGE_NUMBER : NUMBER).format(value);
}

// A tick at midnight names its day.
function formatTick(value, unit) {
  if (!isDate(unit)) return format(value, unit);
  const time = formatDate(value, unit, TIME_OF_DAY);
  return time === "00:00" ? formatDate(value, unit, DAY_AND_MONTH) : time;
}

// Give every series a kind and a colour, and put the points of a scatter plot on one x axis.
function completed(chart) {
  const series = chart.series.map((each, index) => ({ ...each, kind: each.kind ?? (each.points ? "points" : "line"), colour: each.colour ?? seriesColour(index) }));
  if (chart.x) return { spans: [], marks: [], ...chart, series };
  const points = series.flatMap((each) => each.points.map(([x, y, name]) => ({ x, y, name, each }))).sort((a, b) => a.x - b.x);
  for (const each of series) each.values = points.map((point) => (point.each === each ? point.y : null));
  return { spans: [], marks: [], ...chart, series, points, x: points.map((point) => point.x) };
}

// Return what to draw, back to front. A stack is drawn from its top down, so that each part covers the next one's foot.
function layers({ series, x, step }) {
  let floor = x.map(() => 0);
  const stack = [];
  const others = [];
  for (const each of series.filter(({ kind }) => kind !== "table")) {
    if (each.stacked) {
      floor = floor.map((height, index) => height + (each.values[index] ?? 0));
      stack.unshift({ ...each, values: floor });
    } else {
      others.push(each);
    }
  }
  // A step has a point at each end, so that one between two gaps is drawn too.
  return [...stack, ...others].map((each) => (step ? { ...each, values: each.values.flatMap((value) => [value, value]) } : each));
}

function hatching(colour, background) {
  const size = Math.round(6 * devicePixelRatio);
  const context = Object.assign(element("canvas"), { width: size, height: size }).getContext("2d");
  context.fillStyle = background;
  context.fillRect(0, 0, size, size);
  context.strokeStyle = colour;
  context.lineWidth = devicePixelRatio;
  context.stroke(new Path2D(`M0 ${size}L${size} 0M-1 1L1 -1M${size - 1} ${size + 1}l2 -2`));
  return context.createPattern(context.canvas, "repeat");
}

function seriesOptions(layer, chart, themed) {
  const colour = themed(layer.colour);
  const line = { stroke: colour, width: 2, points: { show: chart.x.length === 1 && !chart.step }, paths: uPlot.paths.linear() };
  switch (layer.kind) {
    case "dashed": return { ...line, width: 1.5, dash: [5, 4].map((length) => length * devicePixelRatio) };
    case "area": return { ...line, width: 0, fill: colour };
    case "hatched": return { ...line, width: 0, fill: hatching(colour, themed("--card")) };
    case "bars": return { ...line, width: 0, fill: colour, points: { show: false }, paths: uPlot.paths.bars({ size: [0.8, 60] }) };
    case "points": return { stroke: colour, paths: () => null, points: { show: true, size: 9, fill: colour } };
    default: return line;
  }
}

function axisOptions(unit, label, themed) {
  const lines = { stroke: themed("--line"), width: 1 };
  return {
    label, font: FONT, labelFont: FONT, labelSize: AXIS_NAME_SIZE, stroke: themed("--soft"), grid: lines, ticks: { ...lines, size: 4 },
    values: (_, ticks) => ticks.map((tick) => formatTick(tick, unit)),
    ...(unit === "duration" ? { incrs: DURATION_TICKS } : {}),
  };
}

// Make room for the widest label of the y axis, so that none is cut.
function widthOfLabels({ ctx }, labels) {
  ctx.save();
  ctx.font = FONT;
  const widths = (labels ?? []).map((label) => ctx.measureText(label).width);
  ctx.restore();
  return Math.ceil(Math.max(12, ...widths)) + 14;
}

function drawSpansAndMarks(plot, chart, themed) {
  const { ctx, bbox } = plot;
  const across = (value) => Math.min(Math.max(plot.valToPos(value, "x", true), bbox.left), bbox.left + bbox.width);
  ctx.save();
  ctx.globalAlpha = 0.18;
  for (const { from, to, colour = "--soft" } of chart.spans) {
    ctx.fillStyle = themed(colour);
    ctx.fillRect(across(from), bbox.top, across(to) - across(from), bbox.height);
  }
  ctx.globalAlpha = 1;
  Object.assign(ctx, { fillStyle: themed("--ink"), font: FONT.replace("12", 12 * devicePixelRatio), textAlign: "center", textBaseline: "bottom" });
  for (const { at, label } of chart.marks) {
    const half = ctx.measureText(label).width / 2;
    ctx.fillRect(across(at), bbox.top, devicePixelRatio, bbox.height);
    ctx.fillText(label, Math.min(Math.max(across(at), half), ctx.canvas.width - half), bbox.top - 2);
  }
  ctx.restore();
}

function rangeOfX(chart, x) {
  const [first, last] = [x[0] ?? 0, x.at(-1) ?? 1];
  const hasBars = chart.series.some(({ kind }) => kind === "bars");
  const margin = chart.points ? (last - first) / 20 : hasBars ? (last - first) / Math.max(1, x.length - 1) / 2 : 0;
  return first === last ? [first >= 0 && chart.points ? Math.max(0, first - 1) : first - 1, last + 1] : [first >= 0 && chart.points ? Math.max(0, first - margin) : first - margin, last + margin];
}

function plot(view) {
  const { chart, frame } = view;
  view.width = frame.clientWidth;
  view.plot?.destroy();
  const style = getComputedStyle(frame);
  const themed = (name) => style.getPropertyValue(name).trim();
  const drawn = layers(chart);
  const x = chart.step ? chart.x.flatMap((at) => [at, at + chart.step]) : chart.x;
  // With steps, the pointer is over the last one that has begun, which need not be the nearest.
  const indexAt = ({ cursor, posToVal }) => (chart.step ? chart.x.findLastIndex((at) => at <= posToVal(cursor.left, "x")) : cursor.idx);
  view.plot = new uPlot({
    width: view.width || 600,
    height: chart.height ?? 220,
    padding: [chart.marks.length ? 20 : 10, RIGHT_MARGIN, 0, 0],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    ...(chart.xUnit === "utc" ? { tzDate: (at) => uPlot.tzDate(new Date(at * 1000), "Etc/UTC") } : {}),
    scales: {
      x: { time: isDate(chart.xUnit), range: chart.xRange ?? rangeOfX(chart, x) },
      y: { range: (_, __, highest) => [0, chart.top && !(highest > chart.top) ? chart.top : uPlot.rangeNum(0, highest || 1, 0.05, true)[1]] },
    },
    axes: [
      { ...axisOptions(chart.xUnit, chart.xLabel, themed), size: 28, space: 64 },
      { ...axisOptions(chart.yUnit, chart.yLabel, themed), size: chart.inset ? chart.inset - (chart.yLabel ? AXIS_NAME_SIZE : 0) : widthOfLabels },
    ],
    series: [{}, ...drawn.map((layer) => seriesOptions(layer, chart, themed))],
    hooks: {
      draw: [(each) => drawSpansAndMarks(each, chart, themed)],
      setCursor: [(each) => { view.reading.textContent = each.cursor.left >= 0 ? describe(chart, indexAt(each)) : ""; }],
    },
  }, [x, ...drawn.map((layer) => layer.values)], frame);
}

// Return the table's headers, and a function that gives one of its rows.
function tableOf(chart) {
  const xName = chart.xLabel ?? (chart.xUnit === "utc" ? "Time (UTC)" : "Time");
  if (chart.points) {
    const row = ({ each, name, x, y }) => [name ? `${each.label}: ${name}` : each.label, format(x, chart.xUnit), format(y, chart.yUnit)];
    return [["Point", xName, chart.yLabel ?? "Value"], (index) => row(chart.points[index])];
  }
  const row = (index) => [format(chart.x[index], chart.xUnit), ...chart.series.map(({ values, gap }) => (
    values[index] === null ? gap ?? chart.gap ?? "not known" : format(values[index], chart.yUnit)))];
  return [[xName, ...chart.series.map(({ label }) => label)], row];
}

function describe(chart, index) {
  if (chart.x[index] === undefined) return "";
  const [headers, rowAt] = tableOf(chart);
  return rowAt(index).map((cell, column) => (column ? `${headers[column]}: ${cell}` : cell)).join(" · ");
}

// The table may be long, so it is made only while it is open.
function fillTable({ chart, details, table }) {
  if (!details.open) return table.replaceChildren();
  const [headers, rowAt] = tableOf(chart);
  const row = (tag, cells) => element("tr", "", ...cells.map((text, column) => {
    const cell = element(tag, column ? "number" : "", text);
    if (column) cell.dataset.label = headers[column];
    return cell;
  }));
  const body = element("tbody", "", ...chart.x.map((_, index) => row("td", rowAt(index))));
  table.ariaLabel = chart.title;
  table.replaceChildren(element("table", "cards", element("thead", "", row("th", headers)), body));
}

export function legendItem(label, colour, kind = "area") {
  const swatch = element("i", kind);
  swatch.style.setProperty("--colour", `var(${colour})`);
  return element("li", "", swatch, label);
}

function fillLegend({ chart, legend }) {
  const spans = new Map(chart.spans.map(({ label, colour }) => [label, colour ?? "--soft"]));
  legend.replaceChildren(
    ...chart.series.filter(({ kind }) => kind !== "table").map(({ label, colour, kind }) => legendItem(label, colour, kind)),
    ...[...spans].map(([label, colour]) => legendItem(label, colour, "span")),
  );
}

function readByKey(view, event) {
  const { chart } = view;
  const last = chart.x.length - 1;
  const index = { ArrowLeft: (view.index ?? last + 1) - 1, ArrowRight: (view.index ?? -1) + 1, Home: 0, End: last }[event.key];
  if (index === undefined || last < 0) return;
  event.preventDefault();
  view.index = Math.min(Math.max(index, 0), last);
  view.plot.setCursor({ left: view.plot.valToPos(chart.x[view.index] + (chart.step ?? 0) / 2, "x"), top: 0 }, false);
  view.reading.textContent = describe(chart, view.index);
}

const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const view = shown.get(target);
    if (view && view.frame.clientWidth && view.frame.clientWidth !== view.width) requestAnimationFrame(() => plot(view));
  }
});

function createView(container) {
  const table = Object.assign(element("div", "chart-table"), { tabIndex: 0, role: "group" });
  const view = {
    frame: Object.assign(element("div", "chart-frame"), { tabIndex: 0, role: "img" }),
    legend: element("ul", "chart-legend"),
    reading: Object.assign(element("p", "chart-reading"), { ariaLive: "polite" }),
    details: element("details", "", element("summary", "screen-only", "Show as a table"), table),
    table,
  };
  view.frame.addEventListener("keydown", (event) => readByKey(view, event));
  view.details.addEventListener("toggle", () => fillTable(view));
  container.classList.add("chart");
  container.replaceChildren(view.frame, view.legend, view.reading, view.details);
  shown.set(container, view);
  resizes.observe(container);
  return view;
}

function forgetRemovedCharts() {
  for (const [container, view] of shown) {
    if (container.isConnected) continue;
    view.plot?.destroy();
    resizes.unobserve(container);
    shown.delete(container);
  }
}

// The element must be in the document, since its width and colours come from there.
export function drawChart(container, chart) {
  forgetRemovedCharts();
  const view = shown.get(container) ?? createView(container);
  const json = JSON.stringify(chart);
  if (json === view.json) return;
  Object.assign(view, { json, chart: completed(chart) });
  view.frame.ariaLabel = `${chart.title}. The arrow keys read its values, and a table follows.`;
  fillLegend(view);
  fillTable(view);
  plot(view);
}

// A canvas keeps the colours and the width that it was drawn with.
for (const medium of ["(prefers-color-scheme: dark)", "print"]) {
  matchMedia(medium).addEventListener("change", () => shown.forEach(plot));
}

// A page that is whole in one file has its charts in attributes.
for (const container of document.querySelectorAll("[data-chart]")) drawChart(container, JSON.parse(container.dataset.chart));
