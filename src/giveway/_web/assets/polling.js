// This module fetches JSON from the server again and again, and knows how old the answers are.

const RETRY_AFTER = 1000;
const GIVE_UP_AFTER = 30000;
// While the ledger is too busy to answer, a page keeps what it has for this long, and says nothing.
export const PATIENCE = 15000;
const NOT_MODIFIED = 304;
const UNAVAILABLE = 503;

// A Poll fetches a path every `pause` milliseconds until `signal` aborts, except while the tab is
// hidden. The path may be a function, and the pause a function of the last answer. A poll that
// fails is tried again. It calls `onData` with each new answer, and `onTried` after every fetch.
export class Poll {
  // When the last answer came, and why the last fetch failed if it did, with its HTTP status.
  answeredAt = null;
  failure = null;
  status = null;
  #round = new AbortController();
  #path = null;
  // The last answer's path, ETag and pause.
  #last = null;
  #unavailableSince = null;

  constructor(path, pause, onData, onTried, signal) {
    this.pauseAfter = typeof pause === "function" ? pause : () => pause;
    this.pathOf = typeof path === "function" ? path : () => path;
    document.addEventListener("visibilitychange", () => this.#round.abort(), { signal });
    signal.addEventListener("abort", () => this.#round.abort());
    this.#run(onData, onTried, signal);
  }

  // Drop the fetch that is under way if it is for another path, and fetch the present one at once.
  followPath() {
    if (this.pathOf() !== this.#path) this.#round.abort();
  }

  async #run(onData, onTried, signal) {
    while (!signal.aborted) {
      this.#round = new AbortController();
      const round = this.#round.signal;
      const isAsleep = document.hidden && this.answeredAt;
      if (isAsleep) this.#unavailableSince = null;
      const pause = isAsleep ? null : await this.#fetch(round, onData);
      if (round.aborted) continue;
      queueMicrotask(onTried);
      await new Promise((resolve) => {
        if (!isAsleep) setTimeout(resolve, pause);
        round.addEventListener("abort", resolve);
      });
    }
  }

  // Return how long to wait before the next fetch.
  async #fetch(round, onData) {
    const path = (this.#path = this.pathOf());
    const last = this.#last?.path === path ? this.#last : null;
    try {
      const headers = last?.tag ? { "If-None-Match": last.tag } : {};
      const response = await fetch(path, { headers, signal: AbortSignal.any([round, AbortSignal.timeout(GIVE_UP_AFTER)]) });
      const body = await (response.ok ? response.json() : response.text());
      if (round.aborted) return 0;
      this.status = response.status;
      if (!response.ok && response.status !== NOT_MODIFIED) {
        const canWait = response.status === UNAVAILABLE && last && Date.now() - (this.#unavailableSince ??= Date.now()) < PATIENCE;
        this.failure = canWait ? null : body;
        return RETRY_AFTER;
      }
      this.failure = this.#unavailableSince = null;
      this.answeredAt = Date.now();
      this.#last = { path, tag: response.headers.get("ETag"), pause: response.ok ? this.pauseAfter(body) : last.pause };
      // A fault in a view is reported like any other, and does not end the polling.
      if (response.ok) queueMicrotask(() => onData(body));
      return this.#last.pause;
    } catch {
      if (!round.aborted) [this.status, this.failure] = [null, "The server does not answer."];
      return RETRY_AFTER;
    }
  }
}
