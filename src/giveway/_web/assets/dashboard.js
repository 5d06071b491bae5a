// This module is the dashboard's shell. It opens the view that the address names, and says whether
// what is shown is current.
//
// A view is two files: views/NAME.html is its markup, which holds no data, and views/NAME.js
// exports `open(page)`, which is called with a Page once the markup is in place.

import { addressOf, readAddress } from "./address.js";
import { Poll } from "./polling.js";
import { byId, createElement, createLink, formatDuration, update, withAttributes } from "./show.js";

// Each view has a title. One that is `under` another has no link of its own in the header.
const VIEWS = new Map([
  ["overview", { title: "Overview" }],
  ["jobs", { title: "Jobs" }],
  ["job", { title: "Job", under: "jobs" }],
  ["timeline", { title: "Timeline" }],
  ["teams", { title: "Teams" }],
  ["use", { title: "Use" }],
]);
const PULSE_EVERY = 3000;
const LATE_BY = 3000;

// A Page is what the shell offers the open view.
class Page {
  polls = [];
  #listeners = [];
  #closing = new AbortController();
  // This aborts when the view is left. Pass it to addEventListener.
  signal = this.#closing.signal;

  constructor(view) {
    this.view = view;
    this.title = VIEWS.get(view)?.title ?? "No such view";
  }

  // The address's parameters, as an object of texts.
  get parameters() {
    return readAddress().parameters;
  }

  // Return this view's address, with some parameters changed. An empty one is dropped.
  addressWith(changes) {
    return addressOf(this.view, { ...this.parameters, ...changes });
  }

  // Go to that address. With `replace`, as for each letter of a search, Back skips the present one.
  go(changes, { replace = false } = {}) {
    history[replace ? "replaceState" : "pushState"](null, "", this.addressWith(changes));
    this.changed();
  }

  // Call `listener` now, and whenever the parameters change.
  onParameters(listener) {
    this.#listeners.push(listener);
    listener(this.parameters);
  }

  // Poll a JSON route while the view is open. If `path` is a function and a change of parameters
  // changes what it returns, that is fetched at once. The shell reports failures.
  poll(path, pause, onData) {
    this.polls.push(new Poll(path, pause, (data) => {
      if (this.signal.aborted) return;
      onData(data);
      restoreScroll();
    }, showFreshness, this.signal));
  }

  changed() {
    for (const listener of this.#listeners) listener(this.parameters);
    for (const poll of this.polls) poll.followPath();
    showFreshness();
  }

  close() {
    this.#closing.abort();
  }
}

let page = null;
let serverTitle = "";
let watchedSince = Date.now();
let shownAsOf = null;
let nextLook = null;
// Where the user had scrolled to in a view that Back has returned to, until it is long enough.
let scrollWanted = 0;

function restoreScroll() {
  if (!scrollWanted) return;
  scrollTo(0, scrollWanted);
  if (scrollY >= scrollWanted - 1) scrollWanted = 0;
}

async function followAddress() {
  const { view } = readAddress();
  if (page?.view === view) return page.changed();
  const isFirst = !page;
  page?.close();
  const opened = (page = new Page(view));
  showLinks(view);
  showFreshness();
  if (!VIEWS.has(view)) return byId("view").replaceChildren(createElement("p", "card", `There is no view named "${view}".`));
  try {
    const markup = fetch(`views/${view}.html`).then((response) => (response.ok ? response.text() : Promise.reject()));
    // A browser remembers that a module failed to load, so the server is first seen to answer.
    const html = await markup;
    const module = await import(`./views/${view}.js`);
    if (opened !== page) return;
    byId("view").replaceChildren(document.createRange().createContextualFragment(html));
    scrollWanted = history.state?.scrolled ?? 0;
    scrollTo(0, 0);
    if (!isFirst) byId("view").focus({ preventScroll: true });
    queueMicrotask(() => module.open(opened));
  } catch {
    if (opened !== page) return;
    byId("view").replaceChildren(createElement("p", "card", "This view will open when the server answers."));
    opened.view = null;
    setTimeout(followAddress, PULSE_EVERY);
  }
}

function showLinks(view) {
  const current = VIEWS.get(view)?.under ?? view;
  const links = [...VIEWS].filter(([, { under }]) => !under).map(([name, { title }]) =>
    withAttributes(createLink(addressOf(name), title), name === current ? { "aria-current": "page" } : {}));
  update(byId("views"), ...links);
}

const pulse = new Poll("pulse.json", PULSE_EVERY, ({ title, problems }) => {
  serverTitle = title;
  update(byId("title"), `on ${title}`);
  byId("problems").hidden = !problems.length;
  update(byId("problems"), ...problems.map((text) => createElement("li", "", text)));
}, showFreshness, new AbortController().signal);

const timeOfDay = (date) => [date.getHours(), date.getMinutes(), date.getSeconds()].map((part) => String(part).padStart(2, "0")).join(":");

// A frozen server neither answers nor refuses, so this goes by the clock, and not by failures alone.
function showFreshness() {
  const now = Date.now();
  const silentAt = Math.max(pulse.answeredAt, watchedSince) + PULSE_EVERY + LATE_BY;
  const isSilent = now >= silentAt && !document.hidden;
  const isStale = isSilent || Boolean(pulse.failure);
  clearTimeout(nextLook);
  if (!document.hidden) nextLook = setTimeout(showFreshness, isStale ? 1000 : silentAt - now);

  // The time is that of the view's oldest part, so it changes when the view is painted anyway.
  const answered = page.polls.map((poll) => poll.answeredAt).filter(Boolean);
  const asOf = answered.length ? Math.min(...answered) : pulse.answeredAt;
  const time = asOf && timeOfDay(new Date(asOf));
  let trouble = [pulse, ...page.polls].find((poll) => poll.failure)?.failure ?? "";
  if (pulse.status === 401) trouble = "The server no longer takes this browser's token. Reload the page to give it.";
  else if (isSilent) trouble = "The server does not answer.";
  const freshness = isStale ? `Not live: as of ${time}, ${formatDuration((now - asOf) / 1000)} ago` : `Live, as of ${time}`;
  showText("pulse", asOf ? freshness : "Connecting");
  // A screen reader speaks each change of this text, so the age is not in it.
  showText("trouble", `${trouble.trim()}${isStale && asOf ? ` This is how things were at ${time}.` : ""}`);
  byId("pulse").classList.toggle("bad", isStale);
  document.body.classList.toggle("stale", isStale);
  const title = [page.title, serverTitle ? `Giveway on ${serverTitle}` : "Giveway"].join(" · ");
  if (document.title !== title) document.title = title;
  shownAsOf = asOf;
}

function showText(id, text) {
  if (byId(id).textContent !== text) update(byId(id), text);
}

// Only paper has the day.
addEventListener("beforeprint", () => showText("day", shownAsOf ? new Date(shownAsOf).toLocaleDateString("en-GB", { dateStyle: "long" }) : ""));
addEventListener("hashchange", followAddress);
addEventListener("click", ({ target }) => target.closest("a") && history.replaceState({ scrolled: scrollY }, ""));
for (const kind of ["wheel", "keydown", "pointerdown"]) addEventListener(kind, () => (scrollWanted = 0));
document.addEventListener("visibilitychange", () => {
  watchedSince = Date.now();
  showFreshness();
});
followAddress();
