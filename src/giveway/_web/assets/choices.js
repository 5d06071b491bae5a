// This module offers a choice among a few values of one parameter of the address, such as a span of time.

import { byId, createLink, update, withAttributes } from "./show.js";

// Fill the element whose id is the parameter's name with a link for each label. Return a function that gives the chosen value.
export function offerChoice(page, parameter, labels, usual) {
  const chosen = () => (Object.hasOwn(labels, page.parameters[parameter]) ? page.parameters[parameter] : usual);
  page.onParameters(() => update(byId(parameter), ...Object.entries(labels).map(([value, label]) =>
    withAttributes(createLink(page.addressWith({ [parameter]: value }), label), value === chosen() ? { "aria-current": "true" } : { class: "screen-only" }))));
  return chosen;
}

export const SPANS = { day: "Day", week: "Week", month: "4 weeks", quarter: "13 weeks", year: "Year", all: "All" };
