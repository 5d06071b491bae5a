// These functions run inside a page for checks.py. Each fault that they return is a sentence.

window.checks = (() => {
  const SLACK = 1.5;
  const NOT_SHOWN = "script, style, noscript, template, select, textarea, canvas, title, .visually-hidden";
  const NOT_PRINTED = ".screen-only, .more > summary, .chart details:not([open]), .chart-reading";
  const FOCUSABLE = "a[href], button, input, select, textarea, summary, label, [tabindex]";
  // A longer word may be a user's name for something, which has to break somewhere.
  const SHORT_WORD = /(?<![\p{L}\p{N}$,._=])[\p{L}\p{N}$,._=]{2,14}(?![\p{L}\p{N}$,._=])/gu;

  const lineage = (element) => (element ? [element, ...lineage(element.parentElement)] : []);
  const describe = (element) => element.cloneNode().outerHTML.slice(0, 100);
  const quote = (node) => JSON.stringify(node.data.trim().slice(0, 60));

  // Text in a closed <details> counts, since a reader can open it and paper cannot.
  function isDisplayed(element) {
    return lineage(element).map((each) => getComputedStyle(each)).every(
      (style) => style.display !== "none" && style.visibility !== "hidden");
  }

  function textNodes() {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    return nodes.filter(({ data, parentElement }) => (
      data.trim() && !parentElement.closest(NOT_SHOWN) && isDisplayed(parentElement)));
  }

  function rangeOf(node, start = 0, end = node.length) {
    const range = new Range();
    range.setStart(node, start);
    range.setEnd(node, end);
    return range;
  }

  function isCut(node, onPaper) {
    const text = rangeOf(node).getBoundingClientRect();
    const isWider = (box) => text.left < box.left - SLACK || text.right > box.right + SLACK;
    return isWider({ left: 0, right: innerWidth }) || lineage(node.parentElement).some((element) => {
      const { overflowX, overflowY } = getComputedStyle(element);
      const box = element.getBoundingClientRect();
      const hidesBelow = onPaper ? overflowY !== "visible" : ["hidden", "clip"].includes(overflowY);
      const confines = overflowX !== "visible" || element.matches(".card, td, th");
      return (confines && isWider(box)) || (hidesBelow && text.bottom > box.bottom + SLACK);
    });
  }

  function brokenWords(node) {
    const lines = (range) => new Set([...range.getClientRects()].filter((box) => box.width).map((box) => box.top)).size;
    if (lines(rangeOf(node)) < 2) return [];
    return [...node.data.matchAll(SHORT_WORD)]
      .filter((word) => lines(rangeOf(node, word.index, word.index + word[0].length)) > 1)
      .map(([word]) => `the word "${word}" is broken`);
  }

  function layoutFaults(onPaper) {
    const folded = [...document.querySelectorAll("details:not([open])")];
    for (const details of folded) details.open = true;
    const nodes = textNodes();
    const width = document.documentElement.scrollWidth;
    const faults = [
      ...(width > innerWidth ? [`the page is ${width} px wide`] : []),
      ...nodes.filter((node) => isCut(node, onPaper)).map((node) => `${quote(node)} is cut`),
      ...nodes.flatMap(brokenWords),
    ];
    for (const details of folded) details.open = false;
    return faults;
  }

  async function axeFaults(rules) {
    const { violations } = await axe.run({ preload: false, resultTypes: ["violations"], ...(rules && { runOnly: rules }) });
    return violations.map(({ id, nodes }) => `${id}, ${nodes.length} times, as in ${nodes[0].html.slice(0, 150)}: ${nodes[0].failureSummary}`);
  }

  const mouseOnly = () => [...document.body.querySelectorAll("*")]
    .filter((element) => getComputedStyle(element).cursor === "pointer")
    .filter((element) => !element.closest(FOCUSABLE) && !element.querySelector(FOCUSABLE))
    .map((element) => `${describe(element)} needs a mouse`);

  function focus() {
    const element = document.activeElement;
    if (element === document.body) return null;
    const { outlineStyle, boxShadow } = getComputedStyle(element);
    return { name: describe(element), isMarked: outlineStyle !== "none" || boxShadow !== "none" };
  }

  // A live page changes, so what it should print is noted at the moment that it does.
  function notePrinting() {
    // Blending makes each canvas a group in the PDF, where its paths could not otherwise be told from the page's.
    const sheet = new CSSStyleSheet();
    sheet.replaceSync("@media print { canvas { mix-blend-mode: multiply; } }");
    document.adoptedStyleSheets = [sheet];
    const printable = (selector) => [...document.querySelectorAll(selector)]
      .filter((element) => isDisplayed(element) && !element.closest(NOT_PRINTED));
    addEventListener("beforeprint", () => {
      window.checks.printed = {
        texts: textNodes().filter((node) => !node.parentElement.closest(NOT_PRINTED)).map((node) => node.data),
        bars: printable(".bar i, .pair i, .key").filter((bar) => bar.offsetWidth).map((bar) => getComputedStyle(bar).backgroundColor),
        canvases: printable("canvas").filter((canvas) => canvas.offsetWidth).length,
      };
    }, { once: true });
  }

  return { layoutFaults, axeFaults, mouseOnly, focus, notePrinting };
})();
