// Making elements and wording figures. Every name goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

export const themed = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

const FIGURES = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const CENTS = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export const figure = (amount) => FIGURES[amount >= 100 ? 0 : amount >= 1 ? 1 : 2].format(amount);

export function money(amount, currency) {
  const text = (amount >= 100 ? FIGURES[0] : CENTS).format(amount);
  return /\p{L}$/u.test(currency) ? `${text} ${currency}` : currency + text;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60), hours = Math.floor(minutes / 60);
  if (!(minutes > 0)) return `${Math.max(0, Math.floor(seconds))}s`;
  if (!hours) return `${minutes}m`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

const drawn = new Map();

// Each column is a header and a class. A table that has not changed keeps its selection.
export function fillTable(id, columns, rows, whenEmpty) {
  const cells = (tag, row) => row.map((cell, n) => make(tag, columns[n][1], cell));
  const table = rows.length
    ? make("table", "", make("tr", "", ...cells("th", columns.map(([header]) => header))),
      ...rows.map((row) => make("tr", "", ...cells("td", row))))
    : make("p", "soft", whenEmpty);
  if (drawn.get(id)?.isEqualNode(table)) return;
  drawn.set(id, table);
  byId(id).replaceChildren(table);
}
