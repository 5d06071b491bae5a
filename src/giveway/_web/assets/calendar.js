// This module shows the calendar, and the jobs that have deadlines. Dates are in the viewer's time zone.

import { addressOfJob } from "./address.js";
import { byId, createElement, createLink, fillTable, formatDate, formatDuration, formatNumber } from "./show.js";

const DEADLINE_STATES = { "on-track": ["on track", "good"], "at-risk": ["at risk", "warn"], missed: ["missed", "bad"] };

export function describeBooking(booking) {
  const what = booking.team ? `Reserved for team ${booking.team}` : "Maintenance";
  const end = booking.ends_at === null ? "until it is undone" : `until ${formatDate(booking.ends_at)}`;
  return `${what}${booking.reason ? ` (${booking.reason})` : ""} ${booking.has_begun ? end : `from ${formatDate(booking.starts_at)}`}`;
}

function fromNow(date, scene) {
  const ahead = date - scene.date;
  return ahead > 0 ? `in ${formatDuration(ahead)}` : `${formatDuration(-ahead)} ago`;
}

const withDetail = (text, detail) => createElement("div", "", text, createElement("p", "soft", detail));

function listOfJobs({ names, count }, outcome, tone) {
  if (!count) return "";
  const more = count > names.length ? ` and ${formatNumber(count - names.length)} more` : "";
  return createElement("p", tone, `${outcome}: ${count === 1 ? "job" : "jobs"} ${names.join(", ")}${more}`);
}

export function showCalendar(scene) {
  const rows = scene.calendar.map((booking) => [
    withDetail(booking.name, booking.repeat ?? ""),
    withDetail(booking.team ? `team ${booking.team}` : "maintenance", booking.reason),
    withDetail(formatDate(booking.starts_at), booking.has_begun ? "under way" : fromNow(booking.starts_at, scene)),
    booking.ends_at === null ? "when undone" : formatDate(booking.ends_at),
    createElement("div", "", formatNumber(booking.gpus), booking.missing ? createElement("p", "bad", `${formatNumber(booking.missing)} short`) : ""),
    booking.team && booking.has_begun ? withDetail(formatNumber(booking.unused), booking.lent ? `${formatNumber(booking.lent)} of them lent` : "") : "",
    createElement("div", "", listOfJobs(booking.in_the_way, "Will not be stopped", "bad"), listOfJobs(booking.losing_work, "Will lose work", "warn")),
  ]);
  const columns = [["Name", "name"], ["For", "name"], ["Starts"], ["Ends"], ["GPUs", "number"], ["Unused", "number"], ["Jobs in the way", "name"]];
  byId("calendar-card").hidden = !rows.length;
  fillTable("calendar", columns, rows, "");
}

export function showDeadlines(scene) {
  const { counts, jobs } = scene.deadlines;
  const stateLabel = (state, prefix = "") => createElement("b", DEADLINE_STATES[state][1], prefix + DEADLINE_STATES[state][0]);
  const rows = jobs.map((job) => [
    createLink(addressOfJob(job.id), job.name), job.team, job.tier, withDetail(formatDate(job.at), fromNow(job.at, scene)), stateLabel(job.state),
    withDetail(job.reason, promotionOf(job)),
  ]);
  const more = Object.values(counts).reduce((sum, count) => sum + count, 0) - rows.length;
  if (more) rows.push([`and ${formatNumber(more)} more`, "", "", "", "", ""]);
  byId("deadlines-card").hidden = !rows.length;
  const states = Object.keys(DEADLINE_STATES).filter((state) => counts[state]).reverse();
  byId("deadline-counts").replaceChildren(...states.map((state) => stateLabel(state, `${formatNumber(counts[state])} `)));
  fillTable("deadlines", [["Job", "name"], ["Team", "name"], ["Tier"], ["Due"], ["Outlook", "when"], ["Now", "name"]], rows, "");
}

function promotionOf(job) {
  if (job.promotion_refused) return `Not promoted: ${job.promotion_refused}`;
  return job.promote_at === null ? "" : `To be promoted to ${job.escalate_to} at ${formatDate(job.promote_at)}`;
}
