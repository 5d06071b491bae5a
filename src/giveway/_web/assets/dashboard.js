// Keeping the page up to date: the fleet every two seconds, and the ledger a little less often.

import { drawChart } from "./chart.js";
import { drawMap } from "./map.js";
import { byId, duration, figure, fillTable, make, money, styled } from "./show.js";

const MOST_ROWS = 200;
const chosen = { "colour-by": "team", period: "86400" };
let scene = null;
let history = null;

const perCent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const total = (quota) => (typeof quota === "number" ? quota : Object.values(quota ?? {}).reduce((a, b) => a + b, 0));

function showFigures() {
  const month = history?.month;
  const priced = (key) => (month ? money(month.total[key], month.currency) + (month.assumed_price ? "*" : "") : "unknown");
  const figures = [
    ["Allocated", perCent(scene.held, scene.gpus), `${figure(scene.held)} of ${figure(scene.gpus)} GPUs`],
    ["Used", scene.measured ? perCent(scene.used, scene.measured) : "unknown", scene.measured ? `of ${figure(scene.measured)} measured` : "no GPU is measured"],
    ["Idle", scene.measured ? figure(scene.idle) : "unknown", "GPUs flagged", scene.idle ? "bad" : ""],
    ["Waiting", figure(scene.waiting), scene.waiting === 1 ? "job" : "jobs"],
    ["Cost", priced("cost"), "this month"],
    ["Saved", priced("saving"), "by reclaiming", month?.total.saving ? "good" : ""],
  ];
  byId("figures").replaceChildren(...figures.map(([name, value, detail, tone]) =>
    make("div", "card", make("span", "", name), make("b", tone, value), make("span", "", detail))));
}

function showTeams() {
  const teams = [...scene.teams].sort((a, b) => b.used - a.used || a.name.localeCompare(b.name));
  const most = teams.reduce((size, team) => Math.max(size, team.used, total(team.guarantee)), 1);
  const width = (gpus) => `${(100 * gpus) / most}%`;
  const rows = teams.slice(0, MOST_ROWS).map((team) => {
    const borrowed = team.borrowed + team.spare, guarantee = total(team.guarantee);
    const bar = make("div", "bar",
      styled(make("i"), { width: width(Math.max(0, team.used - borrowed)) }),
      styled(make("i", "borrowed"), { width: width(borrowed) }),
      guarantee ? styled(make("u"), { left: `calc(${width(guarantee)} - 2px)` }) : "");
    const budget = team.budget_used === null ? "" : make("span", team.budget_used >= 0.8 ? "bad" : "", perCent(team.budget_used, 1));
    return [team.name, bar, figure(team.used), guarantee ? figure(guarantee) : "", borrowed ? figure(borrowed) : "", budget];
  });
  const columns = [["Team", "name"], ["", "wide"], ["Holds", "number"], ["Guarantee", "number"], ["Borrows", "number"], ["Budget", "number"]];
  fillTable("teams", columns, rows, "No team has a job.");
}

function showJobs() {
  const who = [["Job", "name job"], ["Team", "name"], ["Tier"], ["GPUs", "number"]];
  const of = (job) => [job.name, job.team, job.tier, figure(job.gpus)];
  const rows = scene.queue.map((job) => [...of(job), duration(scene.now - job.since), job.reason]);
  const more = scene.waiting - rows.length;
  if (more) rows.push([`and ${figure(more)} more`, "", "", "", "", ""]);
  fillTable("queue", [...who, ["Waited", "number"], ["Why it waits"]], rows, "Nothing waits.");
  const idle = scene.jobs.filter((job) => job.idle).sort((a, b) => b.gpus - a.gpus).slice(0, MOST_ROWS);
  byId("idle-card").hidden = !idle.length;
  fillTable("idle", [...who, ["User", "name"], ["What happens"]], idle.map((job) => [...of(job), job.user, job.idle]), "");
}

function showHistory() {
  const { month, notices } = history, { currency } = month;
  drawChart(history, scene, Number(chosen.period));
  fillTable("notices", [["When", "when"], ["Job", "name job"], ["Why it was stopped"]],
    notices.map((each) => [`${duration(scene.now - each.at)} ago`, each.job, each.reason]), "None in the last week.");
  const columns = ["Held", "Used", "Redone", "Cost", "Saved"].map((header) => [header, "number"]);
  const rows = month.lines.slice(0, MOST_ROWS).map((line) => [
    line.team, figure(line.held_hours), line.used_hours === null ? "unknown" : figure(line.used_hours),
    figure(line.redone_hours), money(line.cost, currency), money(line.saving, currency),
  ]);
  fillTable("money", [["Team", "name"], ...columns], rows, "Nothing has run this month.");
  const assumed = month.assumed_price ? `* A price of ${money(month.assumed_price, currency)} a GPU-hour is assumed. ` : "";
  byId("money-notes").textContent = assumed + history.saving_rule;
}

function show() {
  if (!scene) return;
  byId("title").textContent = `on ${scene.title}`;
  byId("problems").hidden = !scene.problems.length;
  byId("problems").replaceChildren(...scene.problems.map((text) => make("li", "", text)));
  showFigures();
  drawMap(scene, chosen["colour-by"]);
  showTeams();
  showJobs();
  if (history) showHistory();
}

async function follow(path, pause, take, fail) {
  for (;;) {
    let answered = false;
    try {
      const answer = await fetch(path, { signal: AbortSignal.timeout(60000) });
      answered = answer.ok;
      if (answered) take(await answer.json());
      else fail(await answer.text());
    } catch {
      fail("The server does not answer.");
    }
    if (answered) show();
    do await new Promise((wake) => setTimeout(wake, answered ? pause : 1000));
    while (document.hidden);
  }
}

function setPulse(text, isStale) {
  byId("pulse").textContent = text;
  byId("pulse").className = isStale ? "bad" : "soft";
  document.body.classList.toggle("stale", isStale);
}

for (const group of Object.keys(chosen)) {
  byId(group).addEventListener("click", ({ target }) => {
    if (!target.value) return;
    chosen[group] = target.value;
    for (const button of byId(group).children) button.setAttribute("aria-pressed", button === target);
    show();
  });
}
addEventListener("resize", show);

follow("scene.json", 2000, (found) => {
  scene = found;
  setPulse(`Live, as of ${new Date(found.now * 1000).toLocaleTimeString("en-GB")}`, false);
}, (why) => setPulse(`${why} This is how things last were.`, true));
follow("history.json", 5000, (found) => { history = found; }, () => {});
