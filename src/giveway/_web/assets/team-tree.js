// This module shows the teams as a tree, in which a team's figures include those of its children.

import { addressOf } from "./address.js";
import { legendItem } from "./chart.js";
import { createElement, createLink, createTable, formatNumber, styled } from "./show.js";

const DEEPEST_INDENT = 6;

export const teamLegend = () => [
  legendItem("Held, not borrowed", "--blue"), legendItem("Borrowed", "--series-2"), legendItem("Guarantee", "--ink", "upright"),
];

function nameCell(team, hasChildren, parameters) {
  const link = createLink(addressOf("teams", { ...parameters, team: team.name }), team.name);
  const cell = createElement("div", team.depth ? "branch" : "", link,
    team.parent ? createElement("span", "visually-hidden", `, part of ${team.parent}`) : "",
    hasChildren ? createElement("span", "soft", " in all") : "");
  return styled(cell, { marginLeft: `${Math.max(0, Math.min(team.depth, DEEPEST_INDENT) - 1) * 14}px` });
}

function bar({ held, borrowed, guarantee }, most) {
  const width = (gpus) => `${(100 * gpus) / most}%`;
  return createElement("div", "bar",
    styled(createElement("i"), { width: width(held - borrowed) }),
    styled(createElement("i", "borrowed"), { width: width(borrowed) }),
    guarantee ? styled(createElement("u"), { left: `calc(${width(guarantee)} - 2px)` }) : "");
}

// `more` lists further columns, each as a header and a function of the team.
export function teamTable(teams, { parameters = {}, more = [] } = {}) {
  if (!teams.length) return createElement("p", "soft", "No team has a job.");
  const parents = new Set(teams.map((team) => team.parent));
  const most = teams.reduce((size, team) => Math.max(size, team.held, team.guarantee), 1);
  const budget = ({ budget_used: used }) => (used === null ? "" : createElement("span", used >= 0.8 ? "bad" : "", `${Math.round(100 * used)}%`));
  const figures = [
    ["Holds", (team) => formatNumber(team.held)],
    ["Guarantee", (team) => (team.guarantee ? formatNumber(team.guarantee) : "")],
    ["Borrows", (team) => (team.borrowed ? formatNumber(team.borrowed) : "")],
    ...(teams.some((team) => team.budget_used !== null) ? [["Budget used", budget]] : []),
    ...more,
  ];
  const rows = teams.map((team) => Object.assign(
    [nameCell(team, parents.has(team.name), parameters), bar(team, most), ...figures.map(([, figure]) => figure(team))], { key: team.name }));
  const table = createTable([["Team", "name"], ["Now", "team-bar"], ...figures.map(([header]) => [header, "number"])], rows);
  table.classList.add("tree");
  return table;
}
