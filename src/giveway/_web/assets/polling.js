// This module fetches JSON from the server again and again, and knows how old the answers are.

const RETRY_AFTER = 1000;
const GIVE_UP_AFTER = 30000;

// A Poll fetches a path every `pause` milliseconds until `signal` aborts, except while the tab is
// hidden. The path may be a function, and the pause a function of the last answer. A poll that
// fails is tried again.
export class Poll {
  // When the last answer came, and why the last fetch failed if it did, with its HTTP status.
  answeredAt = null;
  failure = null;
  status = null;
  #round = new AbortController();
  #path = null;

  constructor(path, pause, onData, signal) {
    this.pauseAfter = typeof pause === "function" ? pause : () => pause;
    this.pathOf = typeof path === "function" ? path : () => path;
    document.addEventListener("visibilitychange", () => this.#round.abort(), { signal });
    signal.addEventListener("abort", () => this.#round.abort());
    this.#run(onData, signal);
  }

  // Drop the fetch that is under way if it is for another path, and fetch the present one at once.
  followPath() {
    if (this.pathOf() !== this.#path) this.#round.abort();
  }

  async #run(onData, signal) {
    while (!signal.aborted) {
      this.#round = new AbortController();
      const round = this.#round.signal;
      const data = document.hidden && this.answeredAt ? null : await this.#fetch(round);
      if (round.aborted) continue;
      // A fault in a view is reported like any other, and does not end the polling.
      if (data) queueMicrotask(() => onData(data));
      await new Promise((resolve) => {
        setTimeout(resolve, data ? this.pauseAfter(data) : RETRY_AFTER);
        round.addEventListener("abort", resolve);
      });
    }
  }

  async #fetch(round) {
    this.#path = this.pathOf();
    try {
      const response = await fetch(this.#path, { signal: AbortSignal.any([round, AbortSignal.timeout(GIVE_UP_AFTER)]) });
      const body = await (response.ok ? response.json() : response.text());
      this.status = response.status;
      this.failure = response.ok ? null : body;
      if (!response.ok) return null;
      this.answeredAt = Date.now();
      return body;
    } catch {
      if (!round.aborted) [this.status, this.failure] = [null, "The server does not answer."];
      return null;
    }
  }
}
