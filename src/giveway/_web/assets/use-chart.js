// This module describes the chart of held beside busy, and what the charts of the ledger have in common.

const DAY = 86400;

// The ledger's days begin at midnight in UTC.
export const timeAxis = ({ x, step }) => ({ x, step, xUnit: step >= DAY ? "utc" : "date" });

export const shaded = (stretches, label, colour) => stretches.map(([from, to]) => ({ from, to, label, colour }));

export function useChart(use) {
  const isPartlyMeasured = use.unmeasured.some(Boolean);
  return {
    title: "Held and busy GPUs, as shares of the fleet",
    ...timeAxis(use),
    yUnit: "percent",
    top: 100,
    series: [
      { label: "Held", values: use.held, colour: "--ink" },
      { label: "Busy", values: use.busy, kind: "area", colour: "--blue", stacked: true },
      { label: "Held, not busy", values: use.not_busy, kind: "area", colour: "--pale", stacked: true },
      ...(isPartlyMeasured ? [{ label: "Held, not measured", values: use.unmeasured, kind: "hatched", colour: "--grey", stacked: true }] : []),
    ],
    spans: [...shaded(use.unrecorded, "No record"), ...shaded(use.size_assumed, "Fleet's size assumed", "--amber")],
  };
}
