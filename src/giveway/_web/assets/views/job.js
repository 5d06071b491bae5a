// This view tells the story of one job, or sums up a sweep.

import { addressOf, addressOfJob, withQuery } from "../address.js";
import { asSentence, formatMoment, formatStart, introduce, isLive, labelOf, reasonWith, stateOf } from "../job-words.js";
import { PATIENCE } from "../polling.js";
import { byId, createElement, createLink, createTable, formatDate, formatDuration, formatNumber, styled, update, withAttributes } from "../show.js";

const POLL_EVERY = 2000;
const OLD_AFTER = 10;
const ACTIONS = {
  start: "Started", protect: "Protected", promote: "Promoted", deadline: "Deadline", wait: "Waits", queue: "Queued", flag: "Idle",
  notice: "Given notice", reprieve: "Notice withdrawn", stop: "Stopped", requeue: "Queued again", close: "Ended",
};
const AT_NOTICE = {
  saved: "It saved.", unreported: "It reported nothing.", unhandled: "It died of the signal, and did not save.", unsaved: "It did not save.",
};
const PARTS = { pale: "waited", blue: "ran", red: "ran, and the work was lost" };

const paragraph = (...children) => createElement("p", "", ...children);
const sum = (amounts) => amounts.reduce((total, amount) => total + amount, 0);
const gpuHours = (hours) => `${hours > 0 && hours < 0.01 ? "under 0.01" : formatNumber(hours)} GPU-hours`;
const lengthOf = (attempt, story) => (attempt.ended_at ?? story.now) - attempt.started_at;

// A fact with no value is left out.
function facts(pairs) {
  const items = pairs.filter(([, value]) => value).map(([name, value]) =>
    withAttributes(createElement("div", "", createElement("dt", "", name), createElement("dd", "", value)), { "data-key": name }));
  return createElement("dl", "facts", ...items);
}

// A section with no content is hidden.
function fill(id, heading, children) {
  byId(id).hidden = !children;
  update(byId(id), createElement("h2", "", heading), ...(children ?? []));
}

function outlookFacts(story) {
  const { outlook, job } = story;
  if (!outlook) return [];
  const age = story.now - outlook.at > OLD_AFTER ? `, ${formatDuration(story.now - outlook.at)} ago` : "";
  const start = outlook.like_jobs ? asSentence(outlook.like_jobs.text) : formatStart(outlook, story);
  const basis = outlook.start_at === null ? " from the time limits of the jobs ahead" : ", if no job arrives or ends early";
  const victims = (outlook.giving_way ?? []).map((victim) => createElement("div", "", introduce(victim)));
  return [
    [story.tasks ? "Next task's place" : "Place in the queue", outlook.place && `${formatNumber(outlook.place)} of ${formatNumber(outlook.waiting)}${age}`],
    ["Estimated start", outlook.like_jobs ? start : start + basis],
    ["To give way to it", job.state === "waiting" && victims.length && createElement("div", "", ...victims)],
  ];
}

function showNow(story) {
  const { job, tasks, deadline } = story;
  const filtered = (name) => job[name] && createLink(addressOf("jobs", { [name]: job[name] }), job[name]);
  const since = formatDuration(story.now - job.since);
  const counts = Object.entries(tasks ?? {}).map(([state, count]) => `${formatNumber(count)} ${state}`).join(", ");
  const why = story.giving_way_to ? reasonWith(story.reason, story.giving_way_to) : story.reason;
  fill("job-now", `${tasks ? "Sweep" : "Job"} ${labelOf(job)}`, [
    createElement("p", "lead", stateOf(job.state), isLive(job.state) ? ` for ${since}` : ` ${since} ago`, ...(why ? [": ", why] : []), "."),
    createElement("p", "warn", [story.idle && asSentence(story.idle), story.problem].filter(Boolean).join(" ")),
    facts([
      ...outlookFacts(story),
      ["Tasks", tasks && createLink(addressOf("jobs", { sweep: job.id }), counts)],
      ["Sweep", !tasks && story.sweep && createLink(addressOfJob(story.sweep), story.sweep)],
      ["User", filtered("user")], ["Team", filtered("team")], ["Tier", filtered("tier")], ["Standing", story.standing],
      [tasks ? "GPUs for each task" : "GPUs", formatNumber(job.gpus)], ["Nodes", story.nodes],
      ["Submitted", formatMoment(job.submitted_at, story)],
      ["Time limit", story.time_limit && formatDuration(story.time_limit)],
      ["Deadline", deadline && `${formatDate(deadline.at)}, ${deadline.state.replace("-", " ")}`],
    ]),
  ]);
}

// Each attempt gets a line on one scale of time, and so does the present wait.
function timeline(story) {
  const { attempts, job } = story;
  const lines = attempts.map((attempt) => {
    const end = attempt.ended_at ?? story.now;
    const lostFrom = end - attempt.lost;
    return [`Attempt ${attempt.number}`, [["pale", attempt.started_at - attempt.waited, attempt.started_at], ["blue", attempt.started_at, lostFrom], ["red", lostFrom, end]]];
  });
  if (job.state === "waiting") lines.push(["Now", [["pale", job.since, story.now]]]);
  const moments = lines.flatMap(([, parts]) => parts.flatMap(([, from, to]) => [from, to]));
  const [first, last] = [Math.min(...moments), Math.max(...moments)];
  const share = (seconds) => `${((100 * seconds) / (last - first || 1)).toFixed(1)}%`;
  const bar = (parts) => createElement("div", "bar", ...parts.filter(([, from, to]) => to > from).map(([colour, from, to]) =>
    styled(createElement("i", colour), { left: `min(${share(from - first)}, 100% - 2px)`, width: share(to - from) })));
  const picture = createElement("div", "attempts-in-time",
    ...lines.flatMap(([label, parts]) => [createElement("span", "", label), bar(parts)]), createElement("span"),
    createElement("div", "ends", createElement("span", "", formatMoment(first, story, { withSeconds: true })), createElement("span", "", formatMoment(last, story, { withSeconds: true }))));
  return [
    withAttributes(picture, { role: "img", "aria-label": "The attempts over time. The table below has the same figures." }),
    createElement("p", "legend", ...Object.entries(PARTS).map(([colour, text]) => createElement("span", "", createElement("i", `key ${colour}`), text))),
  ];
}

function showAttempts(story) {
  const { attempts, job } = story;
  const columns = [
    ["Attempt"], ["Started", "when"], ["Waited", "number"], ["Ran", "number"], ["GPUs", "number"], ["Nodes", "owner"],
    ["Busy", "number"], ["Work lost", "number"], ["How it ended", "name"],
  ];
  const rows = attempts.map((attempt) => Object.assign([
    attempt.job === job.id ? `Attempt ${attempt.number}`
      : createElement("span", "name", `Attempt ${attempt.number}, as `, createLink(addressOfJob(attempt.job, job.submitted), attempt.job)),
    formatMoment(attempt.started_at, story), formatDuration(attempt.waited), formatDuration(lengthOf(attempt, story)),
    formatNumber(attempt.gpus), attempt.nodes, attempt.use === null ? "unknown" : `${Math.round(attempt.use)}%`,
    !attempt.ended_at ? "" : !story.knows_lost_work ? "unknown" : attempt.lost ? formatDuration(attempt.lost) : "none",
    attempt.ended_at ? reasonWith(attempt.reason ?? "no record says", attempt.gave_way_to) : "it is under way",
  ], { key: String(attempt.number) }));
  const times = attempts.filter((attempt) => attempt.gave_way).length;
  const summary = times ? `It has given way ${times === 1 ? "once" : `${times} times`}.` : "It has never had to give way.";
  fill("job-attempts", "Attempts", rows.length ? [paragraph(summary), ...timeline(story), createTable(columns, rows)] : null);
}

function wayOfSaving(declared) {
  if (declared === "never") return "It does not say that it saves.";
  return declared === "on-notice" ? "It saves when it is given notice." : `It saves every ${formatDuration(parseFloat(declared))}.`;
}

function showCheckpoints(story) {
  const { checkpoints, attempts } = story;
  const heading = "Checkpoints and lost work";
  if (story.tasks) return fill("job-checkpoints", heading, null);
  if (!story.knows_lost_work) return fill("job-checkpoints", heading, [paragraph("The scheduler is not told of this job's checkpoints. Its owner can see them with 'giveway why'.")]);
  const lost = sum(attempts.map((attempt) => attempt.lost));
  const hours = sum(attempts.map((attempt) => attempt.lost * attempt.gpus)) / 3600;
  const seconds = checkpoints?.save_seconds;
  const took = seconds ? `, and took ${seconds < 1 ? "under 1s" : formatDuration(seconds)}` : "";
  const last = checkpoints?.saved_at ? `${formatMoment(checkpoints.saved_at, story)}, ${formatDuration(story.now - checkpoints.saved_at)} ago${took}` : "None was reported.";
  fill("job-checkpoints", heading, checkpoints && [facts([
    ["Saving", wayOfSaving(checkpoints.checkpoint)],
    ["Last checkpoint", "saved_at" in checkpoints && last],
    ["At its last notice", AT_NOTICE[checkpoints.at_notice]],
    ["Work lost", !story.problem && (lost ? `${formatDuration(lost)}, which is ${gpuHours(hours)}` : "None.")],
  ])]);
}

function showUse(story) {
  const { attempts } = story;
  const held = sum(attempts.map((attempt) => attempt.gpus * lengthOf(attempt, story)));
  const measured = sum(attempts.map((attempt) => attempt.gpus * attempt.measured));
  const busy = sum(attempts.map((attempt) => attempt.gpus * attempt.measured * (attempt.use ?? 0)));
  fill("job-use", "Use of its GPUs", attempts.length ? [facts([
    ["Held", gpuHours(held / 3600)],
    ["Busy now", story.use !== null && `${Math.round(story.use)}%`],
    ["Busy on average", measured ? `${Math.round(busy / measured)}%, in the ${Math.min(100, Math.round((100 * measured) / held))}% of that time that was measured` : "Nothing has measured it."],
  ])] : null);
}

function showCommands({ commands }) {
  const items = commands.map(({ purpose, command }) => withAttributes(createElement("li", "",
    createElement("span", "", purpose), createElement("code", "", command),
    withAttributes(createElement("button", "screen-only", "Copy"), { type: "button", "aria-label": `Copy: ${command}` })), { "data-key": purpose }));
  fill("job-commands", "Commands", items.length ? [createElement("ul", "commands", ...items)] : null);
}

function showDecisions(story) {
  const rows = story.decisions.map(({ at, action, reason }) =>
    Object.assign([ACTIONS[action] ?? action, formatMoment(at, story, { withSeconds: true }), reason], { key: `${at} ${action} ${reason}` }));
  fill("job-decisions", "Latest decisions", rows.length ? [createTable([["Decision", "when"], ["When", "when"], ["Why", "name wide"]], rows)] : null);
}

function showOnly(heading, ...children) {
  for (const section of byId("view").querySelectorAll("section")) section.hidden = true;
  fill("job-now", heading, [paragraph(...children)]);
}

// The clipboard's own interface is refused to a page on plain HTTP, so this copies a selection.
function copy(button) {
  getSelection().selectAllChildren(button.previousSibling);
  const isCopied = document.execCommand("copy");
  button.textContent = isCopied ? "Copied" : "Selected";
  update(byId("copied"), `${button.textContent}: ${button.previousSibling.textContent}`);
}

export function open(page) {
  byId("job-commands").addEventListener("click", ({ target }) => target.matches("button") && copy(target));
  let wholeAt = -Infinity;
  page.onParameters(({ id = "" }) => {
    wholeAt = -Infinity;
    page.title = `Job ${id}`;
    showOnly(page.title, "Loading.");
  });
  page.poll(() => withQuery("job.json", page.parameters), POLL_EVERY, (story) => {
    if (story.is_ledger_slow && Date.now() - wholeAt < PATIENCE) return;
    if (!story.problem) wholeAt = Date.now();
    if (!story.job) {
      const { id = "" } = page.parameters;
      return showOnly(page.title, story.problem ?? "No job with this id is known.", " ", createLink(addressOf("jobs", { q: id }), "Search the list"), ".");
    }
    page.title = `Job ${labelOf(story.job)}`;
    for (const show of [showNow, showAttempts, showCheckpoints, showUse, showCommands, showDecisions]) show(story);
  });
}
