// This view shows who has held the GPUs and who is forecast to, with reservations and maintenance.

import { drawChart, legendItem, RIGHT_MARGIN, SERIES_COLOURS, seriesColour } from "../chart.js";
import { offerChoice } from "../choices.js";
import { lanesPicture, runsTable } from "../lanes.js";
import { byId, createElement, fillTable, formatDate, formatNumber, update } from "../show.js";
import { shaded } from "../use-chart.js";

const SPANS = { hour: "±1 hour", shift: "±6 hours", day: "±1 day", week: "±1 week" };
const LEFT_MARGIN = 60;

const fillNotes = (id, notes) => update(byId(id), ...notes.filter(Boolean).map((note) => createElement("li", "", note)));

// A tier or team has the colour that the overview's map gives it, if all can have one. Others get those left over.
function coloursOf(timeline, by) {
  const known = by === "team" ? timeline.names.team.toSorted() : timeline.names.tier;
  const indexes = timeline.by[by].map(({ name }) => (known.length <= SERIES_COLOURS ? known.indexOf(name) : -1));
  const spare = [...Array(SERIES_COLOURS).keys()].filter((index) => !indexes.includes(index));
  return indexes.map((index) => seriesColour(index < 0 ? spare.pop() : index));
}

function showChart(timeline, by) {
  const { x, step, since, now, until, date_ahead: ahead } = timeline;
  const colours = coloursOf(timeline, by);
  const ifAny = (series) => (series.values?.some(Boolean) ? [series] : []);
  const spans = [...shaded(timeline.unrecorded, "No record"), { from: now, to: x.at(-1) + step, label: "Forecast", colour: "--pale" }];
  // Above the rows of GPUs, the plot has the same edges as they do. The style sheet has the rest of that.
  byId("timeline-chart").classList.toggle("above-lanes", Boolean(timeline.lanes));
  drawChart(byId("timeline-chart"), {
    title: `GPUs held by each ${by}, past and forecast`,
    x: x.map((at) => at + ahead),
    step,
    xRange: [since + ahead, until + ahead],
    inset: timeline.lanes ? LEFT_MARGIN : undefined,
    xUnit: "date",
    yLabel: "GPUs",
    height: 260,
    series: [
      ...timeline.by[by].map(({ name, values }, index) => ({ label: name, values, kind: "area", colour: colours[index], stacked: true })),
      ...ifAny({ label: "Waiting jobs, by estimate", values: timeline.estimated, kind: "hatched", colour: "--grey", stacked: true }),
      { label: "Fleet", values: timeline.fleet, kind: "dashed", colour: "--soft" },
      ...ifAny({ label: "Reserved", values: timeline.reserved, colour: "--ink", gap: "0" }),
      ...ifAny({ label: "In maintenance", values: timeline.maintenance, colour: "--red", gap: "0" }),
    ],
    spans: spans.map((span) => ({ ...span, from: span.from + ahead, to: span.to + ahead })),
    marks: [{ at: now + ahead, label: "now" }],
  });
  fillNotes("forecast-notes", [`Each step is the mean over ${step / 60} minutes.`, ...timeline.notes, timeline.lanes ? "" : "This fleet is too large to give each GPU a row. The overview has a map of them."]);
}

function showLanes(timeline, by) {
  const { lanes, periods, date_ahead: ahead } = timeline;
  byId("lanes-card").hidden = !lanes?.rows.length;
  if (!lanes) return;
  const names = timeline.by[by].map(({ name }) => name);
  const colours = coloursOf(timeline, by);
  // Those that the chart has summed have the colour of that sum, which comes last.
  const colourOf = (run) => colours.at(names.indexOf(run[by])) ?? seriesColour(0);
  update(byId("lanes"), lanesPicture(timeline, colourOf));
  const isCut = lanes.cut_before !== null || lanes.placed_until !== null;
  update(byId("lanes-legend"),
    ...names.map((name, index) => legendItem(name, colours[index])),
    legendItem("Forecast to start", "--soft", "outline"),
    periods.some(({ team }) => team) ? legendItem("Reserved", "--ink", "hatched") : "",
    periods.some(({ team }) => !team) ? legendItem("Maintenance", "--red", "hatched") : "",
    isCut ? legendItem("Not known in full", "--soft", "span") : "");
  const unplaced = lanes.runs.filter(({ parts }) => !parts.length).length;
  fillNotes("lanes-notes", [
    !lanes.knows_cards && "A node has a row for each of its GPUs, but the rows do not stand for particular cards.",
    lanes.cut_before !== null && `There are too many runs to show those that ended before ${formatDate(lanes.cut_before + ahead)}.`,
    lanes.placed_until !== null && `Which waiting job gets which GPU is not forecast past ${formatDate(lanes.placed_until + ahead)}.`,
    lanes.left_out && `The forecast leaves out the last ${formatNumber(lanes.left_out)} of the queue, which might fill gaps.`,
    unplaced && `The table alone has ${formatNumber(unplaced)} of the runs, whose GPUs were not recorded or are gone.`,
  ]);
  update(byId("runs"), byId("runs-details").open ? runsTable(timeline) : "");
}

function showPeriods({ periods, more_periods: more, date_ahead: ahead }) {
  const rows = periods.map(({ name, team, reason, from, to, gpus }) => [
    name, team ? `team ${team}` : "maintenance", reason, formatDate(from + ahead), to === null ? "when undone" : formatDate(to + ahead), formatNumber(gpus),
  ]);
  if (more) rows.push([`and ${formatNumber(more)} more`, "", "", "", "", ""]);
  fillTable("periods", [["Name", "name"], ["For", "name"], ["Reason", "name"], ["From"], ["To"], ["GPUs", "number"]], rows,
    "There is none in this span.");
}

export function open(page) {
  let timeline = null;
  const by = offerChoice(page, "by", { team: "Team", tier: "Tier" }, "team");
  const span = offerChoice(page, "span", SPANS, "shift");
  const show = () => {
    if (!timeline) return;
    showChart(timeline, by());
    showLanes(timeline, by());
    showPeriods(timeline);
  };
  for (const { style } of [byId("timeline-chart"), byId("lanes")]) {
    style.setProperty("--plot-left", `${LEFT_MARGIN}px`);
    style.setProperty("--plot-right", `${RIGHT_MARGIN}px`);
  }
  page.onParameters(show);
  byId("runs-details").addEventListener("toggle", show);
  page.poll(() => `timeline/${span()}.json`, 5000, (data) => { timeline = data; show(); });
}
