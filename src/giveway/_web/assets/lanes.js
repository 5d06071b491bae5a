// This module shows which job is on which GPU: a row for each GPU, and a bar for each run.
// The picture is for the eye and the mouse. The table beside it has the same runs and links.

import { addressOfJob } from "./address.js";
import { createElement, createLink, createTable, formatDate, formatNumber, styled, withAttributes } from "./show.js";

const OUTSIDE = "(outside)";
const LABEL_HEIGHT = 13;

const labelOf = (run) => (run.name ? `${run.job} ${run.name}` : run.job);
const addressOf = (run, timeline) => addressOfJob(run.job, timeline.reuses_ids && run.submitted);
const perCent = (fraction) => `${(100 * fraction).toFixed(3)}%`;
const rowHeight = (rows) => (rows <= 16 ? 26 : rows <= 64 ? 14 : 6);

// Rows that have the same name, as a node's do, share one label.
function rowLabels(rows, height) {
  const groups = [];
  for (const name of rows) {
    if (groups.at(-1)?.name === name) groups.at(-1).size += 1;
    else groups.push({ name, size: 1 });
  }
  return groups.map(({ name, size }) => withAttributes(
    styled(createElement("div"), { height: `${size * height}px` }), size * height >= LABEL_HEIGHT ? { "data-text": name } : {}));
}

function timeLabels({ since, until, date_ahead: ahead }) {
  const label = (at) => new Date((at + ahead) * 1000).toLocaleString("en-GB", { weekday: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });
  return createElement("div", "lanes-times", ...[label(since), "now", label(until)].map((text) => createElement("span", "", text)));
}

function describeRun(run, { date_ahead: ahead }) {
  const end = run.to === null ? "no time limit" : formatDate(run.to + ahead);
  return { start: formatDate(run.from + ahead), end: run.state === "ended" || run.to === null ? end : `by ${end}` };
}

export function lanesPicture(timeline, colourOf) {
  const { lanes, since, until, now, periods } = timeline;
  const height = rowHeight(lanes.rows.length);
  const across = (at) => Math.min(Math.max(((at ?? until) - since) / (until - since), 0), 1);
  const place = (element, from, to, [top, bottom] = [0, lanes.rows.length]) => styled(element, {
    left: perCent(across(from)), width: perCent(across(to) - across(from)), top: `${top * height}px`, height: `${(bottom - top) * height}px`,
  });
  const bars = lanes.runs.flatMap((run) => run.parts.map((part) => {
    const bar = run.tier === OUTSIDE ? createElement("span") : withAttributes(createLink(addressOf(run, timeline)), { tabindex: -1 });
    const { start, end } = describeRun(run, timeline);
    bar.className = `run ${run.state}`;
    bar.title = `Job ${labelOf(run)}, team ${run.team}, ${run.tier}\n${run.state}: ${start}; ${end}${run.reason ? `\n${run.reason}` : ""}`;
    if ((part[1] - part[0]) * height >= LABEL_HEIGHT) bar.dataset.text = labelOf(run);
    bar.style.setProperty("--colour", `var(${colourOf(run)})`);
    return place(bar, run.from, run.to, part);
  }));
  const booked = periods.flatMap((period, index) => lanes.booked[index].map((part) =>
    place(createElement("div", period.team ? "booked" : "booked maintenance"), period.from, period.to, part)));
  const unknown = [[since, lanes.cut_before], [lanes.placed_until, until]].filter((span) => !span.includes(null));
  const area = styled(createElement("div", "lanes-area",
    ...unknown.map(([from, to]) => place(createElement("div", "unknown"), from, to)), ...bars, ...booked,
    place(createElement("div", "now"), now, now)), { height: `${lanes.rows.length * height}px`, backgroundSize: `100% ${height}px` });
  return withAttributes(createElement("div", "lanes", createElement("div"), timeLabels(timeline),
    createElement("div", "lanes-labels", ...rowLabels(lanes.rows, height)), area), { "aria-hidden": "true" });
}

export function runsTable(timeline) {
  const { rows, runs } = timeline.lanes;
  const where = ({ parts }) => [...new Set(parts.flatMap(([top, bottom]) => rows.slice(Math.floor(top), Math.ceil(bottom))))].join(", ");
  const columns = [["Job", "name"], ["Team", "name"], ["Tier"], ["GPUs", "number"], ["On", "name"], ["State"], ["From"], ["To"]];
  return createTable(columns, runs.map((run) => {
    const { start, end } = describeRun(run, timeline);
    const job = run.tier === OUTSIDE ? labelOf(run) : createLink(addressOf(run, timeline), labelOf(run));
    return [job, run.team, run.tier, formatNumber(run.gpus), where(run) || "not known", run.state, start, end];
  }));
}
