"""This module prints what `giveway audit` found: a table of totals, then the largest findings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from giveway._audit import wording
from giveway._cli.printing.output import print_table, print_wrapped
from giveway._model.doubts import doubts_in

Report = dict[str, Any]

_FINDINGS_SHOWN_PER_KIND = 5


def print_audit(report: Report) -> None:
    print_wrapped(f"Audit of {report['title']}. {wording.headline(report)}")
    for doubt in doubts_in(report):
        print_wrapped(f"In doubt: {doubt.text}")
    kinds = wording.kinds_of_waste(report) + wording.kinds_outside_the_total(report)
    if kinds:
        print()
        _print_totals(report)
    for kind in kinds:
        _print_findings(kind, report["findings"], partial(_rate, currency=report["currency"]))
    print()
    if report["past"]:
        _print_past(report["past"], report["currency"])
    if kinds or report["past"]:
        for line in filter(None, (wording.describe_prices(report), wording.price_footnote(report))):
            print_wrapped(line)
    for caveat in wording.caveats(report):
        print_wrapped(caveat)


def _print_totals(report: Report) -> None:
    sums = [(kind["title"], kind) for kind in wording.kinds_of_waste(report)]
    if sums:
        sums.append((wording.TOTAL, report["wasted"]))
    for kind in wording.kinds_outside_the_total(report):
        sums.append((f"{kind['title']} {wording.OUTSIDE_THE_TOTAL}", kind))
    currency = report["currency"]
    rows = (
        (title, each["findings"], f"{round(each['gpus'], 2):g}", wording.cost(each, currency))
        for title, each in sums
    )
    print_table(["FINDING", "COUNT>", "GPUS>", "A MONTH>"], rows)


def _print_past(past: Report, currency: str) -> None:
    print_wrapped(wording.past_headline(past, currency))
    print()
    rows = (
        (kind["title"], kind["runs"], wording.hours(kind), wording.past_cost(kind, currency))
        for kind in past["kinds"]
    )
    print_table(["IN THAT PERIOD", "RUNS>", "GPU-HOURS>", "COST>"], rows)
    for kind in past["kinds"]:
        if kind["runs"]:
            _print_findings(kind, past["findings"], partial(_sum, currency=currency))
    print()


def _rate(finding: Report, currency: str) -> str:
    waste = wording.gpus(finding["gpus"])
    if finding["monthly_cost"] is not None:
        waste += f", {wording.cost(finding, currency)} a month"
    return f"{waste} ({finding['basis']})"


def _sum(finding: Report, currency: str) -> str:
    cost = wording.past_cost(finding, currency)
    return cost if finding["cost"] is None else f"{wording.hours(finding)} GPU-hours, {cost}"


def _print_findings(kind: Report, of_all: list[Report], amount: Callable[[Report], str]) -> None:
    print(f"\n{kind['title']}")
    findings = [finding for finding in of_all if finding["kind"] == kind["kind"]]
    for finding in findings[:_FINDINGS_SHOWN_PER_KIND]:
        print_wrapped(f"{wording.subject(finding)}: {amount(finding)}", indent="  ")
        print_wrapped(f"{finding['evidence']} {finding['mend']}", indent="    ")
    unlisted = len(findings) - _FINDINGS_SHOWN_PER_KIND
    if unlisted > 0:
        print(f"  ... and {unlisted} more, which --json and --html list.")
