// This view shows how much of the fleet was held, and how much was busy, over days or months.

import { drawChart } from "../chart.js";
import { SPANS, offerChoice } from "../choices.js";
import { byId, createElement, fillTable, formatNumber, update } from "../show.js";
import { timeAxis, useChart } from "../use-chart.js";

const perCent = (share) => `${Math.round(share)}%`;
const isPartlyMeasured = ({ measured }) => measured !== null && measured < 99.5;

// Whatever was not measured may have been busy too.
function busy(period) {
  if (period.busy === null) return period.held_hours ? "not measured" : "0%";
  return isPartlyMeasured(period) ? `at least ${perCent(period.busy)}` : perCent(period.busy);
}

function dates(use, { since, until }) {
  const isInDays = timeAxis(use).xUnit === "utc";
  const parts = isInDays ? { year: "numeric", timeZone: "UTC" } : { hour: "2-digit", minute: "2-digit" };
  return new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", ...parts }).formatRange(since * 1000, until * 1000 - (isInDays ? 1 : 0));
}

function showFigures(use) {
  const periods = use.rows.length > 1 ? [["at first", use.rows.at(-1)], ["lately", use.rows[0]]] : use.rows.map((row) => ["so far", row]);
  const card = (name, figure, period) => createElement("div", "card",
    createElement("span", "", name), createElement("b", "", figure), createElement("span", "", dates(use, period)));
  update(byId("use-figures"),
    ...periods.map(([when, period]) => card(`Held, ${when}`, perCent(period.held), period)),
    ...periods.map(([when, period]) => card(`Busy, ${when}`, busy(period), period)));
}

function notesOn(use) {
  const { whole } = use;
  if (!whole) return ["The ledger has no record of this span."];
  return [
    "Held GPUs are those that a job has. A GPU that works at half of its capacity counts as half busy.",
    whole.measured === 0 && whole.busy === null ? "None of the held hours were measured, so it is not known how busy they were."
      : isPartlyMeasured(whole) && `Only ${perCent(whole.measured)} of the held hours were measured. The others may have been busy or idle.`,
    use.size_assumed.length && "Where the ledger did not record the fleet's size, it is taken to have been the next size that it did.",
    use.unrecorded.length && "Where there is no record, no server was running, or the ledger has dropped that time. It is left out of the figures.",
    timeAxis(use).xUnit === "utc" && "Days begin at midnight in UTC.",
  ];
}

function show(use) {
  showFigures(use);
  drawChart(byId("use-chart"), { ...useChart(use), height: 300 });
  update(byId("use-notes"), ...notesOn(use).filter(Boolean).map((note) => createElement("li", "", note)));
  const figures = ["Fleet, in GPUs", "GPU-hours held", "Held", "Busy", "Held hours measured"];
  fillTable("use-rows", [["Period"], ...figures.map((header) => [header, "number"])], use.rows.map((row) => [
    dates(use, row), formatNumber(row.gpus) + (row.is_size_assumed ? " (assumed)" : ""), formatNumber(row.held_hours),
    perCent(row.held), busy(row), row.measured === null ? "" : perCent(row.measured),
  ]), "There is no record yet.");
}

export function open(page) {
  const span = offerChoice(page, "span", SPANS, "month");
  page.poll(() => `use/${span()}.json`, 15000, show);
}
