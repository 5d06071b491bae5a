// This module creates elements and formats numbers. Every name goes in as text, never as markup.

export const byId = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

export const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();

const NUMBER_FORMATS = [0, 1, 2].map((digits) => new Intl.NumberFormat("en", { maximumFractionDigits: digits }));
const CENTS = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });

export function formatNumber(amount) {
  if (amount >= 100) return NUMBER_FORMATS[0].format(amount);
  return NUMBER_FORMATS[amount >= 1 ? 1 : 2].format(amount);
}

export function formatMoney(amount, currency) {
  const text = (amount >= 100 ? NUMBER_FORMATS[0] : CENTS).format(amount);
  return /\p{L}$/u.test(currency) ? `${text} ${currency}` : currency + text;
}

export function formatDuration(seconds) {
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (!(minutes > 0)) return `${Math.max(0, Math.floor(seconds))}s`;
  if (!hours) return `${minutes}m`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

const DATE = new Intl.DateTimeFormat("en-GB", {
  weekday: "short", day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
});

// The server's two clocks may differ by a second, which must not turn 14:00 into 13:59.
export const formatDate = (date) => DATE.format((date + 1.5) * 1000).replaceAll(",", "");

const shownTables = new Map();

// Each column is a header and a class. An unchanged table is left alone, so selected text stays so.
export function fillTable(id, columns, rows, whenEmpty) {
  const headers = columns.map(([header]) => header);
  const classes = columns.map(([, className]) => className);
  const tableRow = (tag, cells) => createElement("tr", "", ...cells.map((cell, index) => createElement(tag, classes[index], cell)));
  const table = rows.length
    ? createElement("table", "", tableRow("th", headers), ...rows.map((row) => tableRow("td", row)))
    : createElement("p", "soft", whenEmpty);
  if (shownTables.get(id)?.isEqualNode(table)) return;
  shownTables.set(id, table);
  byId(id).replaceChildren(table);
}
