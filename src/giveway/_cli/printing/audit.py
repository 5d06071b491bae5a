"""This module prints what `giveway audit` found: a table of totals, then the largest findings."""

from typing import Any

from giveway._audit import wording
from giveway._cli.printing.output import print_table, print_wrapped
from giveway._protocol.units import show_money

Report = dict[str, Any]

_FINDINGS_SHOWN_PER_KIND = 5


def print_audit(report: Report) -> None:
    print_wrapped(f"Audit of {report['title']}. {wording.headline(report)}")
    kinds = [kind for kind in report["kinds"] if kind["findings"]]
    if kinds:
        print()
        _print_totals(kinds, report["currency"])
    for kind in kinds:
        print(f"\n{kind['title']}")
        findings = [finding for finding in report["findings"] if finding["kind"] == kind["kind"]]
        _print_findings(findings, report["currency"])
    print()
    for caveat in wording.caveats(report):
        is_footnote = kinds and caveat.startswith("The price")
        print_wrapped(f"* {caveat}" if is_footnote else caveat)


def _print_totals(kinds: list[Report], currency: str) -> None:
    rows = (
        (kind["title"], kind["findings"], f"{round(kind['gpus'], 2):g}", _cost(kind, currency))
        for kind in kinds
    )
    print_table(["FINDING", "COUNT>", "GPUS>", "A MONTH>"], rows)


def _print_findings(findings: list[Report], currency: str) -> None:
    for finding in findings[:_FINDINGS_SHOWN_PER_KIND]:
        subject = f"{finding['subject']}, team {finding['team']}"
        waste = f"{wording.gpus(finding['gpus'])}, {_cost(finding, currency)} a month"
        print_wrapped(f"{subject}: {waste} ({finding['basis']})", indent="  ")
        print_wrapped(f"{finding['evidence']} {finding['mend']}", indent="    ")
    unlisted = len(findings) - _FINDINGS_SHOWN_PER_KIND
    if unlisted > 0:
        print(f"  ... and {unlisted} more, which --json and --html list.")


def _cost(finding_or_kind: Report, currency: str) -> str:
    """Return a monthly cost. An asterisk marks one that rests on an assumed price."""
    cost = show_money(finding_or_kind["monthly_cost"], currency)
    return f"{cost}*" if finding_or_kind["price_assumed"] else cost
