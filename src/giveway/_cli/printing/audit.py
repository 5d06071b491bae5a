"""This module prints what `giveway audit` found: a table of totals, then the largest findings."""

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
    kinds = [kind for kind in report["kinds"] if kind["findings"]]
    if kinds:
        print()
        _print_totals(kinds, report["currency"])
    for kind in kinds:
        print(f"\n{kind['title']}")
        findings = [finding for finding in report["findings"] if finding["kind"] == kind["kind"]]
        _print_findings(findings, report["currency"])
    print()
    footnote = wording.price_footnote(report)
    if kinds and footnote:
        print_wrapped(footnote)
    for caveat in wording.caveats(report):
        print_wrapped(caveat)


def _print_totals(kinds: list[Report], currency: str) -> None:
    rows = (
        (
            kind["title"],
            kind["findings"],
            f"{round(kind['gpus'], 2):g}",
            wording.cost(kind, currency),
        )
        for kind in kinds
    )
    print_table(["FINDING", "COUNT>", "GPUS>", "A MONTH>"], rows)


def _print_findings(findings: list[Report], currency: str) -> None:
    for finding in findings[:_FINDINGS_SHOWN_PER_KIND]:
        subject = f"{finding['subject']}, team {finding['team']}"
        waste = wording.gpus(finding["gpus"])
        if finding["monthly_cost"] is not None:
            waste += f", {wording.cost(finding, currency)} a month"
        print_wrapped(f"{subject}: {waste} ({finding['basis']})", indent="  ")
        print_wrapped(f"{finding['evidence']} {finding['mend']}", indent="    ")
    unlisted = len(findings) - _FINDINGS_SHOWN_PER_KIND
    if unlisted > 0:
        print(f"  ... and {unlisted} more, which --json and --html list.")
