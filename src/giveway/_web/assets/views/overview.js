// This view is the fleet at a glance.

import { addressOfJob } from "../address.js";
import { showCalendar, showDeadlines } from "../calendar.js";
import { drawChart } from "../chart.js";
import { offerChoice } from "../choices.js";
import { showPreemptions } from "../job-words.js";
import { drawMap, listenToMap } from "../map.js";
import { byId, createElement, createLink, createTable, fillTable, formatDuration, formatMoney, formatNumber, update } from "../show.js";
import { teamLegend, teamTable } from "../team-tree.js";
import { useChart } from "../use-chart.js";

const ROWS_AT_FIRST = 10;
const MOST_IDLE_JOBS = 200;
const JOB_COLUMNS = [["Job", "name"], ["User", "name"], ["Team", "name"], ["Tier"], ["GPUs", "number"]];

const perCent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const jobCells = (job) => [createLink(addressOfJob(job.id), job.name), job.user, job.team, job.tier, formatNumber(job.gpus)];
const keyed = (key, cells) => Object.assign(cells, { key });

// A screen has the first rows of a long table until the address asks for all. Paper has them all.
function fillFolded(page, id, table) {
  const count = table.tBodies?.[0].rows.length ?? 0;
  const isFolded = count > ROWS_AT_FIRST && page.parameters.all !== id;
  table.classList.toggle("folded", isFolded);
  const link = createLink(page.addressWith({ all: isFolded ? id : "" }), isFolded ? `Show all ${formatNumber(count)}` : "Show fewer");
  update(byId(id), table, count > ROWS_AT_FIRST ? createElement("p", "screen-only small", link) : "");
}

function showFigures(scene, month) {
  const priced = (key) => (month ? formatMoney(month.total[key], month.currency) + (month.assumed_price ? "*" : "") : "unknown");
  const figures = [
    ["Held", perCent(scene.held, scene.gpus), `${formatNumber(scene.held)} of ${formatNumber(scene.gpus)} GPUs`],
    ["Busy", scene.measured ? perCent(scene.used, scene.measured) : "unknown", scene.measured ? `of ${formatNumber(scene.measured)} measured` : "no GPU is measured"],
    ["Idle", scene.measured ? formatNumber(scene.idle) : "unknown", "GPUs flagged", scene.idle ? "bad" : ""],
    ["Waiting", formatNumber(scene.waiting), scene.waiting === 1 ? "job in the queue" : "jobs in the queue"],
    ["Cost", priced("cost"), "this month"],
    ["Saved", priced("saving"), "by reclaiming", month?.total.saving ? "good" : ""],
  ];
  update(byId("figures"), ...figures.map(([name, value, detail, tone]) =>
    createElement("div", "card", createElement("span", "", name), createElement("b", tone, value), createElement("span", "", detail))));
}

function showJobs(page, scene) {
  const waiting = scene.queue.map((job) => keyed(job.id, [...jobCells(job), formatDuration(scene.now - job.since), job.reason]));
  fillTable("queue", [...JOB_COLUMNS, ["Waited", "number"], ["Why it waits", "name"]], waiting,
    scene.waiting ? `${formatNumber(scene.waiting)} jobs wait. The list of jobs has them in order.` : "The queue is empty.");
  const isCut = waiting.length > 0 && waiting.length < scene.waiting;
  update(byId("queue-notes"), isCut ? `These are the first ${waiting.length} of ${formatNumber(scene.waiting)}.` : "");
  const idle = scene.jobs.filter((job) => job.idle).sort((a, b) => b.gpus - a.gpus);
  const rows = idle.slice(0, MOST_IDLE_JOBS).map((job) => keyed(job.id, [...jobCells(job), job.idle]));
  if (idle.length > rows.length) rows.push([`and ${formatNumber(idle.length - rows.length)} more`, "", "", "", "", ""]);
  byId("idle-card").hidden = !idle.length;
  fillFolded(page, "idle", createTable([...JOB_COLUMNS, ["What happens", "name"]], rows));
}

function showMoney(page, month) {
  const money = (key) => (line) => formatMoney(line[key], month.currency);
  const figures = [
    ["Held", (line) => formatNumber(line.held_hours)],
    ["Of that, measured", (line) => formatNumber(line.measured_hours)],
    ["Of that, busy", (line) => (line.used_hours === null ? "unknown" : formatNumber(line.used_hours))],
    ["Redone", (line) => formatNumber(line.redone_hours)],
    ["Cost", money("cost")],
    ...(month.total.reserved_hours > 0 ? [["Reserved, unused", money("unused_reserved_cost")]] : []),
    ["Saved", money("saving")],
  ];
  const rows = month.lines.map((line) => [line.team, ...figures.map(([, figure]) => figure(line))]);
  const table = createTable([["Team", "name"], ...figures.map(([header]) => [header, "number"])], rows);
  fillFolded(page, "money", rows.length ? table : createElement("p", "soft", "Nothing has run this month."));
  const assumed = month.assumed_price ? `* A price of ${formatMoney(month.assumed_price, month.currency)} a GPU-hour is assumed. ` : "";
  update(byId("money-notes"), `${assumed}A team's line has its own jobs, and not its children's. ${month.saving_rule}`);
}

export function open(page) {
  let scene = null;
  let month = null;
  let isPrinting = false;
  const colour = offerChoice(page, "colour", { team: "Team", tier: "Tier", use: "Use" }, "team");
  const showMap = () => scene && drawMap(scene, colour(), isPrinting);
  const showCosts = () => {
    if (!scene) return;
    showFigures(scene, month);
    if (month) showMoney(page, month);
  };
  const show = () => {
    if (!scene) return;
    showMap();
    fillFolded(page, "teams", teamTable(scene.teams));
    showJobs(page, scene);
    showCalendar(scene);
    showDeadlines(scene);
    showCosts();
  };
  update(byId("teams-legend"), ...teamLegend());
  listenToMap();
  page.onParameters(show);
  // A canvas keeps the colours and the width that it was drawn with.
  addEventListener("resize", showMap, { signal: page.signal });
  // A browser counts the pages before the medium changes. If the map grew after that, the last rows would be lost.
  for (const kind of ["beforeprint", "afterprint"]) {
    addEventListener(kind, () => { isPrinting = kind === "beforeprint"; showMap(); }, { signal: page.signal });
  }
  for (const medium of ["(prefers-color-scheme: dark)", "print"]) matchMedia(medium).addEventListener("change", showMap, { signal: page.signal });
  page.poll("overview.json", 2000, (data) => { scene = data; show(); });
  page.poll("use/day.json", 15000, (use) => drawChart(byId("use-chart"), { ...useChart(use), height: 190 }));
  page.poll("preemptions.json", 5000, (data) => showPreemptions("stops", { ...data, preemptions: data.preemptions.slice(0, ROWS_AT_FIRST) }));
  page.poll("costs.json", 5000, (data) => { month = data; showCosts(); });
}
