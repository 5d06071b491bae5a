// This view shows the tree of teams, and each one's guarantee, use and borrowing over time.

import { drawChart } from "../chart.js";
import { SPANS, offerChoice } from "../choices.js";
import { byId, createElement, createLink, formatNumber, update } from "../show.js";
import { teamLegend, teamTable } from "../team-tree.js";
import { shaded, timeAxis } from "../use-chart.js";

const MOST_CHARTS = 12;
const NOTHING_NOW = { held: 0, borrowed: 0, guarantee: 0, budget_used: null };

// A team may have had jobs only in the past, or only since the past was last read.
function showTree(now, past, parameters) {
  const pastOf = new Map(past?.teams.map((team) => [team.name, team]));
  const names = new Set(now.teams.map(({ name }) => name));
  const gone = [...pastOf.values()].filter(({ name }) => !names.has(name)).map((team) => ({ ...team, ...NOTHING_NOW }));
  const mean = (key) => ({ name }) => ((pastOf.get(name)?.[key] ?? null) === null ? "" : formatNumber(pastOf.get(name)[key]));
  const held = now.teams.reduce((sum, team) => sum + (team.depth ? 0 : team.held), 0);
  update(byId("fleet-sum"), `Together they hold ${formatNumber(held)} of ${formatNumber(now.gpus)} GPUs.`);
  update(byId("tree"), teamTable(inOrderOfTree([...now.teams, ...gone]), {
    parameters, more: [["Mean held", mean("mean_held")], ["Mean borrowed", mean("mean_borrowed")]],
  }));
}

function inOrderOfTree(teams) {
  const children = new Map();
  for (const team of teams) children.set(team.parent, [...(children.get(team.parent) ?? []), team]);
  const below = (parent) => (children.get(parent) ?? []).flatMap((team) => [team, ...below(team.name)]);
  return below(null);
}

function teamChart(team, past) {
  const unborrowed = team.held.map((held, index) => held && Math.max(0, held - team.borrowed[index]));
  return {
    title: `GPUs of team ${team.name}`,
    ...timeAxis(past),
    height: 170,
    series: [
      { label: "Held", values: team.held, kind: "table" },
      { label: "Held, not borrowed", values: unborrowed, kind: "area", colour: "--blue", stacked: true },
      { label: "Borrowed", values: team.borrowed, kind: "area", colour: "--series-2", stacked: true },
      { label: "Guarantee", values: team.guarantee, kind: "dashed", colour: "--ink" },
    ],
    spans: [...shaded(past.unrecorded, "No record"), ...shaded(past.guarantees_unknown, "Guarantee not recorded", "--amber")],
  };
}

// Chart the chosen team and its children. With none chosen, chart all the teams, or else the largest at the top of the tree.
function showCharts(past, page) {
  const { team: name } = page.parameters;
  const isFew = past.teams.length <= MOST_CHARTS;
  const wanted = past.teams.filter((team) => (name ? [team.name, team.parent].includes(name) : isFew || !team.depth));
  const largest = new Set(wanted.toSorted((a, b) => b.mean_held - a.mean_held).slice(0, MOST_CHARTS));
  const teams = wanted.filter((team) => largest.has(team));
  const scope = !teams.length ? "The ledger has no such team. " : teams.length < past.teams.length ? `${teams.length} of ${formatNumber(past.teams.length)} teams. Choose any in the tree. ` : "";
  update(byId("charts-scope"), past.teams.length ? scope : "No team has had a job.", name ? createLink(page.addressWith({ team: "" }), "All teams") : "");

  const box = byId("team-charts");
  const names = JSON.stringify(teams.map((team) => [team.name, team.parent]));
  if (box.dataset.teams !== names) {
    box.dataset.teams = names;
    const heading = (team) => createElement("h3", "", team.name, team.parent ? createElement("span", "soft", ` in ${team.parent}`) : "");
    box.replaceChildren(...teams.map((team) => createElement("div", "", heading(team), createElement("div"))));
  }
  teams.forEach((team, index) => drawChart(box.children[index].lastChild, teamChart(team, past)));
}

export function open(page) {
  let now = null;
  let past = null;
  const span = offerChoice(page, "span", SPANS, "week");
  const show = () => {
    if (now) showTree(now, past, page.parameters);
    if (past) showCharts(past, page);
  };
  update(byId("tree-legend"), ...teamLegend());
  page.onParameters(show);
  byId("tree").addEventListener("click", ({ target }) => target.closest("a") && byId("charts-title").scrollIntoView());
  page.poll("teams/now.json", 3000, (data) => { now = data; showTree(now, past, page.parameters); });
  page.poll(() => `teams/${span()}.json`, 15000, (data) => { past = data; show(); });
}
