// This view lists waiting, running and recent jobs. The server searches, sorts and pages them.

import { addressOf, addressOfJob, withQuery } from "../address.js";
import { formatStart, isLive, labelOf, stateOf } from "../job-words.js";
import { byId, createElement, createLink, createTable, formatDuration, formatNumber, update, withAttributes } from "../show.js";

const POLL_EVERY = 3000;
const POLL_FOR_THE_REST_EVERY = 500;
const TYPING_PAUSE = 50;
const OLD_AFTER = 10;
const FILTERS = ["q", "user", "team", "tier", "state", "sweep"];
const STATES = ["waiting", "running", "ended", "done", "failed", "cancelled", "timed-out", "preempted", "reclaimed"];
// Each column has a header, a class, and what the server sorts it by.
const COLUMNS = [
  ["Job", "name job", "job"], ["User", "owner", "user"], ["Team", "owner", "team"], ["Tier", "", "tier"],
  ["GPUs", "number", "gpus"], ["State", "", "state"], ["Since", "number", "since"], ["Place", "number", "place"],
  ["Estimated start", "start"], ["Why", "name"],
];
const ORDERS = COLUMNS.filter(([, , sort]) => sort).flatMap(([header, , sort]) => [[sort, header], [`-${sort}`, `${header}, reversed`]]);

// A long list is renewed less often, so to ask for it as often would only cost the scheduler time.
const pauseAfter = (list) => (list.is_whole ? Math.max(POLL_EVERY, (list.lasts * 1000) / 2) : POLL_FOR_THE_REST_EVERY);

// There can be thousands of users, who seldom change.
const optionsShown = new WeakMap();

// The chosen value is always among the options, even if no job has it at the moment.
function fillSelect(select, options, chosen = "") {
  if (!options.some(([value]) => value === chosen)) options.push([chosen, chosen]);
  const wanted = JSON.stringify(options);
  if (optionsShown.get(select) !== wanted) {
    update(select, ...options.map(([value, text]) => withAttributes(createElement("option", "", text), { value, "data-key": `=${value}` })));
    optionsShown.set(select, wanted);
  }
  if (select.value !== chosen) select.value = chosen;
}

function showFilters(parameters, choices) {
  const { elements } = byId("filters");
  for (const [name, values] of Object.entries({ user: [], team: [], tier: [], ...choices, state: STATES })) {
    fillSelect(elements[name], [["", "Any"], ...values.map((value) => [value, value])], parameters[name]);
  }
  fillSelect(elements.sort, [...ORDERS], parameters.sort || "place");
}

function columnsFor(page) {
  const order = page.parameters.sort || "place";
  return COLUMNS.map(([header, className, sort]) => {
    if (!sort) return [header, className];
    const direction = { [sort]: "ascending", [`-${sort}`]: "descending" }[order];
    const link = createLink(page.addressWith({ sort: order === sort ? `-${sort}` : sort, page: "" }), header);
    return [link, className, direction ? { "aria-sort": direction } : {}];
  });
}

function jobCell(job, page) {
  const isRange = job.count > 1 && !job.tasks;
  const link = createLink(addressOfJob(isRange ? job.sweep : job.id, job.submitted), labelOf(job));
  if (isRange) return createElement("div", "task", link, createElement("span", "soft", ` ${formatNumber(job.count)} tasks`));
  if (!job.tasks) return createElement("div", job.sweep ? "task" : "", link);
  const total = Object.values(job.tasks).reduce((sum, count) => sum + count);
  const tasks = `${formatNumber(total)} ${total === 1 ? "task" : "tasks"}`;
  if (page.parameters.sweep) return createElement("div", "", link, createElement("span", "soft", ` ${tasks}`));
  const toggle = withAttributes(createElement("button", "fold", tasks), {
    type: "button", value: job.id, "aria-expanded": job.is_open, "aria-label": `${tasks} of ${job.id}`,
  });
  return createElement("div", "", link, " ", toggle);
}

function rowOf(job, list, page) {
  const counts = Object.entries(job.tasks ?? {}).map(([state, count]) => createElement("div", "when", `${formatNumber(count)} `, stateOf(state)));
  const since = formatDuration(list.now - job.since);
  const cells = [
    jobCell(job, page), job.user, job.team, job.tier, formatNumber(job.gpus),
    job.tasks ? createElement("div", "", ...counts) : stateOf(job.state),
    isLive(job.state) ? since : `${since} ago`,
    job.outlook?.place ? formatNumber(job.outlook.place) : "",
    job.outlook ? formatStart(job.outlook, list) : "",
    job.reason ?? "",
  ];
  return Object.assign(cells, { key: `${job.id} ${job.submitted} ${Boolean(job.tasks)}` });
}

function showPages({ page: number, pages }, page) {
  const step = (text, to) => withAttributes(
    to === number || to < 1 || to > pages ? createElement("span", "", text) : createLink(page.addressWith({ page: to > 1 && to }), text),
    { "data-key": text, class: "screen-only" });
  byId("pages").hidden = pages === 1;
  update(byId("pages"), step("First", 1), step("Previous", number - 1),
    withAttributes(createElement("b", "", `Page ${formatNumber(number)} of ${formatNumber(pages)}`), { "data-key": "page" }),
    step("Next", number + 1), step("Last", pages));
}

function notesOn(list) {
  const age = (at) => (at && list.now - at > OLD_AFTER ? formatDuration(list.now - at) : null);
  return [
    list.problem,
    list.is_whole ? null : "Places, estimates and ended jobs are still being read.",
    age(list.listed_at) && `The list is ${age(list.listed_at)} old.`,
    age(list.estimated_at) && `Places and estimates are ${age(list.estimated_at)} old.`,
    `Ended jobs are listed for a week, up to the latest ${formatNumber(list.most_ended)}.`,
  ].filter(Boolean).join(" ");
}

// Return the summary, in words.
function show(list, page) {
  const { parameters } = page;
  const filters = FILTERS.filter((name) => parameters[name]);
  const counts = Object.entries(list.counts).map(([state, count]) => `${formatNumber(count)} ${state}`).join(", ");
  const chosen = filters.map((name) => (name === "q" ? `"${parameters.q}"` : `${name} ${parameters[name]}`)).join(", ");
  const clear = createLink(addressOf("jobs"), "Show all jobs");
  clear.className = "screen-only";
  showFilters(parameters, list.choices);
  update(byId("found"), createElement("b", "", counts), ...(filters.length ? [createElement("span", "", ` for ${chosen}. `), clear] : []));
  const none = [filters.length ? "No job matches." : "There are no jobs."];
  if (/^\S+$/.test(parameters.q ?? "")) none.push(" If that is an older job's id, try ", createLink(addressOfJob(parameters.q), "its page"), ".");
  const rows = list.rows.map((job) => rowOf(job, list, page));
  update(byId("jobs"), rows.length ? createTable(columnsFor(page), rows) : createElement("p", "soft", ...none));
  showPages(list, page);
  update(byId("jobs-notes"), notesOn(list));
  return counts;
}

export function open(page) {
  const form = byId("filters");
  const words = form.elements.q;
  let choices = {};
  let typing = null;
  let typedAt = 0;
  let isNewSearch = false;

  // The first letters of a search are one step for Back, and later ones change that step.
  function search() {
    typing = null;
    if (words.value !== (page.parameters.q ?? "")) page.go({ q: words.value, page: "" }, { replace: Boolean(page.parameters.q && words.value) });
  }

  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", ({ target }) => target !== words && page.go({ [target.name]: target.value, page: "" }));
  // A letter is searched for at once, unless it follows the last one as fast as a key repeats.
  words.addEventListener("input", ({ timeStamp }) => {
    clearTimeout(typing);
    if (timeStamp - typedAt < TYPING_PAUSE) typing = setTimeout(search, TYPING_PAUSE);
    else search();
    typedAt = timeStamp;
  });
  page.signal.addEventListener("abort", () => clearTimeout(typing));
  byId("jobs").addEventListener("click", ({ target }) => {
    if (!target.matches(".fold")) return;
    const unfolded = new Set(page.parameters.open?.split(","));
    if (!unfolded.delete(target.value)) unfolded.add(target.value);
    page.go({ open: [...unfolded].join(",") });
  });
  byId("pages").addEventListener("click", ({ target }) => target.matches("a") && byId("found").scrollIntoView({ block: "nearest" }));

  page.onParameters((parameters) => {
    if (!typing && words.value !== (parameters.q ?? "")) words.value = parameters.q ?? "";
    showFilters(parameters, choices);
    isNewSearch = true;
  });
  page.poll(() => withQuery("jobs.json", page.parameters), pauseAfter, (list) => {
    choices = list.choices;
    const summary = show(list, page);
    // A screen reader tells of what the user has asked for, and not of every refresh.
    if (isNewSearch) update(byId("found-aloud"), summary);
    isNewSearch = false;
  });
}
