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
  const [whole, rest] = hours < 24 ? [`${hours}h`, `${minutes % 60}m`] : [`${Math.floor(hours / 24)}d`, `${hours % 24}h`];
  return parseInt(rest) ? `${whole} ${rest}` : whole;
}

// The format is made at its first use, since loading the time zones would hold up the first request.
export function dateFormat(options) {
  let made = null;
  return { format: (milliseconds) => (made ??= new Intl.DateTimeFormat("en-GB", options)).format(milliseconds) };
}

const DATE = dateFormat({
  weekday: "short", day: "numeric", month: "short", year: "numeric", hour: "2-digit", minute: "2-digit", timeZoneName: "short",
});

// The server's two clocks may differ by a second, which must not turn 14:00 into 13:59.
export const formatDate = (date) => DATE.format((date + 1.5) * 1000).replaceAll(",", "");

export function withAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

export const createLink = (href, ...children) => withAttributes(createElement("a", "", ...children), { href });

// Make an element's children equal to these, changing only what differs, so that focus, selection
// and scrolling stay. A child with a data-key is matched by it. The new nodes' listeners may be
// lost, so listen on the parent.
export function update(parent, ...children) {
  const wanted = children.filter((child) => child !== "").map((child) => (child instanceof Node ? child : new Text(child)));
  const keyOf = (node) => node.dataset?.key;
  const keys = new Set(wanted.map(keyOf));
  for (const old of [...parent.childNodes]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  const byKey = new Map([...parent.childNodes].filter(keyOf).map((old) => [keyOf(old), old]));
  let next = parent.firstChild;
  for (const node of wanted) {
    const old = keyOf(node) ? byKey.get(keyOf(node)) : next;
    byKey.delete(keyOf(node));
    if (old?.nodeName !== node.nodeName || keyOf(old) !== keyOf(node)) {
      parent.insertBefore(node, next);
      continue;
    }
    if (old !== next && isInUse(old)) {
      // Moving a node would take the focus or the selection from it, so the others move instead.
      while (next !== old) {
        const passed = next;
        next = next.nextSibling;
        parent.append(passed);
      }
    }
    if (old === next) next = next.nextSibling;
    else parent.insertBefore(old, next);
    makeEqual(old, node);
  }
  while (next) {
    const unwanted = next;
    next = next.nextSibling;
    unwanted.remove();
  }
}

// To ask where the selection is in the midst of changes would have the page laid out each time.
let selected = null;
document.addEventListener("selectionchange", () => (selected = getSelection().anchorNode));

const isInUse = (node) => node.contains(document.activeElement) || node.contains(selected);

function makeEqual(old, node) {
  if (old.isEqualNode(node)) return;
  if (node instanceof Text) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    // The page's security policy lets a script set styles, but not as an attribute.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  update(old, ...node.childNodes);
}

// Each column is a header, a class, and any attributes of the header. A row is a list of cells, and may have a `key`.
export function createTable(columns, rows) {
  const header = ([name, className, attributes]) =>
    withAttributes(createElement(name ? "th" : "td", className, name), name ? { scope: "col", ...attributes } : {});
  const cell = (content, index) => {
    const [name, className] = columns[index];
    const label = name.textContent ?? name;
    // On a phone a row is a card, and its first cell is that card's title.
    return withAttributes(createElement("td", className, ...(content === "" ? [] : [content])), index && label ? { "data-label": label } : {});
  };
  const row = (cells) => withAttributes(createElement("tr", "", ...cells.map(cell)), cells.key ? { "data-key": cells.key } : {});
  return createElement("table", "cards",
    createElement("thead", "", createElement("tr", "", ...columns.map(header))),
    createElement("tbody", "", ...rows.map(row)));
}

export function fillTable(id, columns, rows, whenEmpty) {
  update(byId(id), rows.length ? createTable(columns, rows) : createElement("p", "soft", whenEmpty));
}
