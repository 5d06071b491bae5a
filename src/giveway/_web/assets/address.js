// This module reads and writes the page's address, such as #jobs?user=ann&state=waiting.
// All of it is in the fragment, which a browser keeps while its user gives the token.

export function readAddress() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view: view || "overview", parameters: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

// Parameters with no value are left out.
export function withQuery(path, parameters) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export const addressOf = (view, parameters = {}) => withQuery(`#${view}`, parameters);

// Ids may be given out again, so a link also says when its job was submitted, if that is known.
export const addressOfJob = (id, submitted) => addressOf("job", { id, submitted: submitted && Math.floor(submitted) });
