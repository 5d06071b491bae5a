// This module words what the list of jobs, a job's page and the overview all say of a job.

import { addressOfJob } from "./address.js";
import { createElement, createLink, dateFormat, fillTable, formatDuration } from "./show.js";

const TONES = { running: "good", stopping: "warn", failed: "bad", "timed-out": "bad", preempted: "warn", reclaimed: "warn" };
const TIME = dateFormat({ hour: "2-digit", minute: "2-digit" });
const DAY_AND_TIME = dateFormat({ weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });

export const isLive = (state) => ["waiting", "running", "stopping"].includes(state);
export const labelOf = (job) => (job.name ? `${job.id} ${job.name}` : job.id);
export const linkTo = (job) => createLink(addressOfJob(job.id, job.submitted), labelOf(job));
export const stateOf = (state) => createElement("span", `state ${TONES[state] ?? ""}`, state);
export const asSentence = (clause) => clause.replace(/^./, (letter) => letter.toUpperCase()).replace(/[^.?]$/, "$&.");

export function introduce(job) {
  const owner = job.team ? ` (${job.user}, team ${job.team}, ${job.tier})` : "";
  return createElement("span", "", linkTo(job), owner);
}

// A reason names the job that was given way to by its id alone. This says whose that job is.
export function reasonWith(reason, other) {
  const at = other ? reason.indexOf(`job ${other.id}`) + "job ".length : 0;
  if (at < "job ".length) return reason;
  return createElement("span", "", reason.slice(0, at), introduce(other), reason.slice(at + other.id.length));
}

// `clocks` is any answer that has the scheduler's `now`, and the `date` at that moment.
export function formatMoment(moment, clocks, { withSeconds = false } = {}) {
  const date = new Date((moment + clocks.date - clocks.now) * 1000);
  const isToday = date.toDateString() === new Date(clocks.date * 1000).toDateString();
  const seconds = withSeconds ? `:${String(date.getSeconds()).padStart(2, "0")}` : "";
  return (isToday ? TIME : DAY_AND_TIME).format(date).replaceAll(",", "") + seconds;
}

export function formatStart(outlook, clocks) {
  if (outlook.like_jobs) return `likely within ${formatDuration(outlook.like_jobs.within)}`;
  if (outlook.start_at === null) return "cannot be told";
  const wait = outlook.start_at - clocks.now;
  if (wait < 1) return "any moment";
  return `${outlook.rough ? "roughly " : ""}${formatMoment(outlook.start_at, clocks)}, in ${formatDuration(wait)}`;
}

// Fill an element with the answer of preemptions.json.
export function showPreemptions(id, { now, preemptions }) {
  const rows = preemptions.map(({ at, job, reason, gave_way_to, lost }) => Object.assign([
    introduce(job), `${formatDuration(now - at)} ago`, reasonWith(reason, gave_way_to),
    lost === null ? "unknown" : lost ? formatDuration(lost) : "none",
  ], { key: `${job.id} ${at}` }));
  fillTable(id, [["Job", "name"], ["When", "when"], ["Why it was stopped", "name"], ["Work lost", "number"]], rows, "None in the last week.");
}
