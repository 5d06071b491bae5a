// This view is the fleet at a glance.

import { showCalendar, showDeadlines } from "../calendar.js";
import { drawChart } from "../chart.js";
import { drawMap } from "../map.js";
import { byId, createElement, fillTable, formatDuration, formatMoney, formatNumber, styled } from "../show.js";

const MAX_ROWS = 200;
const choices = { "colour-by": "team", period: "86400" };
let scene = null;
let history = null;

const perCent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;

// A quota is a number, or a number for each GPU model.
function quotaTotal(quota) {
  if (typeof quota === "number") return quota;
  return Object.values(quota ?? {}).reduce((sum, gpus) => sum + gpus, 0);
}

function showFigures() {
  const month = history?.month;
  const priced = (key) => {
    if (!month) return "unknown";
    return formatMoney(month.total[key], month.currency) + (month.assumed_price ? "*" : "");
  };
  const figures = [
    ["Allocated", perCent(scene.held, scene.gpus), `${formatNumber(scene.held)} of ${formatNumber(scene.gpus)} GPUs`],
    ["Used", scene.measured ? perCent(scene.used, scene.measured) : "unknown", scene.measured ? `of ${formatNumber(scene.measured)} measured` : "no GPU is measured"],
    ["Idle", scene.measured ? formatNumber(scene.idle) : "unknown", "GPUs flagged", scene.idle ? "bad" : ""],
    ["Waiting", formatNumber(scene.waiting), scene.waiting === 1 ? "job" : "jobs"],
    ["Cost", priced("cost"), "this month"],
    ["Saved", priced("saving"), "by reclaiming", month?.total.saving ? "good" : ""],
  ];
  byId("figures").replaceChildren(...figures.map(([name, value, detail, tone]) =>
    createElement("div", "card", createElement("span", "", name), createElement("b", tone, value), createElement("span", "", detail))));
}

function showTeams() {
  const teams = [...scene.teams].sort((a, b) => b.used - a.used || a.name.localeCompare(b.name));
  const maxGpus = teams.reduce((size, team) => Math.max(size, team.used, quotaTotal(team.guarantee)), 1);
  const width = (gpus) => `${(100 * gpus) / maxGpus}%`;
  const rows = teams.slice(0, MAX_ROWS).map((team) => {
    const borrowed = team.borrowed + team.spare;
    const guarantee = quotaTotal(team.guarantee);
    const bar = createElement("div", "bar",
      styled(createElement("i"), { width: width(Math.max(0, team.used - borrowed)) }),
      styled(createElement("i", "borrowed"), { width: width(borrowed) }),
      guarantee ? styled(createElement("u"), { left: `calc(${width(guarantee)} - 2px)` }) : "");
    const budgetTone = team.budget_used >= 0.8 ? "bad" : "";
    const budget = team.budget_used === null ? "" : createElement("span", budgetTone, perCent(team.budget_used, 1));
    return [team.name, bar, formatNumber(team.used), guarantee ? formatNumber(guarantee) : "", borrowed ? formatNumber(borrowed) : "", budget];
  });
  const columns = [["Team", "name"], ["", "wide"], ["Holds", "number"], ["Guarantee", "number"], ["Borrows", "number"], ["Budget", "number"]];
  fillTable("teams", columns, rows, "No team has a job.");
}

function showJobs() {
  const jobColumns = [["Job", "name job"], ["Team", "name"], ["Tier"], ["GPUs", "number"]];
  const jobCells = (job) => [job.name, job.team, job.tier, formatNumber(job.gpus)];
  const rows = scene.queue.map((job) => [...jobCells(job), formatDuration(scene.now - job.since), job.reason]);
  const more = scene.waiting - rows.length;
  if (more) rows.push([`and ${formatNumber(more)} more`, "", "", "", "", ""]);
  fillTable("queue", [...jobColumns, ["Waited", "number"], ["Why it waits"]], rows, "Nothing waits.");
  const idle = scene.jobs.filter((job) => job.idle).sort((a, b) => b.gpus - a.gpus).slice(0, MAX_ROWS);
  byId("idle-card").hidden = !idle.length;
  fillTable("idle", [...jobColumns, ["User", "name"], ["What happens"]], idle.map((job) => [...jobCells(job), job.user, job.idle]), "");
}

function showHistory() {
  const { month, notices } = history;
  const { currency } = month;
  drawChart(history, scene, Number(choices.period));
  fillTable("notices", [["When", "when"], ["Job", "name job"], ["Why it was stopped"]],
    notices.map((notice) => [`${formatDuration(scene.now - notice.at)} ago`, notice.job, notice.reason]), "None in the last week.");
  const hasReserved = month.total.reserved_hours > 0;
  const columns = ["Held", "Used", "Redone", "Cost", ...(hasReserved ? ["Reserved, unused"] : []), "Saved"].map((header) => [header, "number"]);
  const rows = month.lines.slice(0, MAX_ROWS).map((line) => [
    line.team, formatNumber(line.held_hours), line.used_hours === null ? "unknown" : formatNumber(line.used_hours),
    formatNumber(line.redone_hours), formatMoney(line.cost, currency),
    ...(hasReserved ? [formatMoney(line.unused_reserved_cost, currency)] : []), formatMoney(line.saving, currency),
  ]);
  fillTable("money", [["Team", "name"], ...columns], rows, "Nothing has run this month.");
  const assumed = month.assumed_price ? `* A price of ${formatMoney(month.assumed_price, currency)} a GPU-hour is assumed. ` : "";
  byId("money-notes").textContent = assumed + history.saving_rule;
}

function show() {
  if (!scene) return;
  showFigures();
  drawMap(scene, choices["colour-by"]);
  showCalendar(scene);
  showDeadlines(scene);
  showTeams();
  showJobs();
  if (history) showHistory();
}

export function open(page) {
  for (const group of Object.keys(choices)) {
    byId(group).addEventListener("click", ({ target }) => {
      if (!target.value) return;
      choices[group] = target.value;
      for (const button of byId(group).children) button.setAttribute("aria-pressed", button === target);
      show();
    });
  }
  addEventListener("resize", show, { signal: page.signal });
  page.poll("scene.json", 2000, (data) => { scene = data; show(); });
  page.poll("history.json", 5000, (data) => { history = data; show(); });
}
