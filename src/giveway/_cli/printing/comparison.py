"""This module prints what `giveway simulate` found: schedulers compared on one history."""

from typing import Any

from giveway._cli.printing.output import plain, print_table, print_wrapped, remark
from giveway._protocol.units import show_duration
from giveway.whatif import _wording as wording

Report = dict[str, Any]

_TEAMS_AT_EACH_END = 5


def print_comparison(report: Report, *, is_cut: bool) -> None:
    """Print the results. `is_cut` means that the replays were stopped early, by --until."""
    print_wrapped(f"Read as {report['history']['format']}: {wording.describe_history(report)}")
    for skipped in wording.describe_skipped(report):
        print_wrapped(f"Left out: {skipped}.")
    today = wording.describe_today(report) if report["today"] else ""
    print_wrapped(f"{wording.DELAY_DEFINITION} {today}")
    print()
    results = report["results"]
    headers = ["", *(f"{plain(result['scheduler'])}>" for result in results)]
    rows = wording.table_rows(results, report["currency"], is_cut=is_cut)
    print_table(headers, ([row.title, *row.cells] for row in rows))
    for scheduler, changes in report["changes"].items():
        print()
        _print_changes(scheduler, changes)
        print()
        print_wrapped(wording.describe_changes(scheduler, changes))
    for caution in wording.cautions(report):
        print_wrapped(caution)


def print_conclusion(report: Report) -> None:
    """Print what follows the search for the smallest fleet."""
    for scheduler in report["smallest_fleet"]:
        print()
        print_wrapped(wording.describe_savings(scheduler, report))
    if wording.SIZING_HINT in report["summary"]:
        print_wrapped(wording.SIZING_HINT)
    print("\nAssumed:")
    for assumption in report["assumptions"]:
        print_wrapped(assumption, indent="- ", hanging="  ")
    for note in report["notes"]:
        remark(f"note: {plain(note)}")


def _print_changes(scheduler: str, changes: Report) -> None:
    """Print how delays would change by tier, by size, and for the teams most affected."""
    teams = wording.worst_first(changes["by_team"])
    unlisted = len(teams) - 2 * _TEAMS_AT_EACH_END
    if unlisted > 0:
        teams = teams[:_TEAMS_AT_EACH_END] + teams[-_TEAMS_AT_EACH_END:]
    rows = [_change_row(f"tier {tier}", change) for tier, change in changes["by_tier"].items()]
    rows += [_change_row(size, change) for size, change in changes["by_size"].items()]
    rows += [_change_row(f"team {team}", change) for team, change in teams]
    headers = ["Mean delay", "jobs>", "today>", f"{plain(scheduler)}>", "sooner>", "later>", ""]
    print_table(headers, rows)
    if unlisted > 0:
        print(f"... and {unlisted} teams between, which --json and --html list.")


def _change_row(title: str, change: Report) -> list[str]:
    return [
        title,
        f"{change['jobs']:,}",
        show_duration(change["mean_before_s"]),
        show_duration(change["mean_after_s"]),
        f"{change['sooner']:,}",
        f"{change['later']:,}",
        "worse off" if wording.is_worse_off(change) else "",
    ]
