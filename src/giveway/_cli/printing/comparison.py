"""This module prints what `giveway simulate` found: schedulers compared on one history."""

from collections.abc import Iterable
from typing import Any

from giveway._cli.printing.output import plain, print_table, print_wrapped, remark
from giveway._model.doubts import Doubt, Figure, doubts_in, is_doubted
from giveway._protocol.units import show_duration
from giveway.whatif import _wording as wording
from giveway.whatif._calendar_wording import describe_calendar
from giveway.whatif._idle_wording import describe_idle
from giveway.whatif._losers import worst_first

Report = dict[str, Any]

_TEAMS_AT_EACH_END = 5


def print_comparison(report: Report) -> None:
    """Print the results, after any doubts about the gains and the costs."""
    print_wrapped(f"Read as {report['history']['format']}: {wording.describe_history(report)}")
    for skipped in wording.describe_skipped(report):
        print_wrapped(f"Left out: {skipped}.")
    today = wording.describe_today(report) if report["today"] else ""
    print_wrapped(f"{wording.DELAY_DEFINITION} {today}")
    _print_doubts(doubt for doubt in doubts_in(report) if not _is_about_sizing(doubt))
    print()
    results = report["results"]
    headers = ["", *(f"{plain(wording.column_title(result))}>" for result in results)]
    print_table(headers, ([row.title, *row.cells] for row in wording.table_rows(report)))
    if any(map(wording.has_unfinished_jobs, results)):
        print_wrapped(wording.UNFINISHED_FOOTNOTE)
    for scheduler, changes in report["changes"].items():
        print()
        _print_changes(scheduler, changes, report)
    findings = wording.describe_gains(report) + describe_calendar(report) + describe_idle(report)
    for paragraph in findings:
        print()
        print_wrapped(paragraph)


def print_conclusion(report: Report) -> None:
    """Print what follows the search for the smallest fleet."""
    _print_doubts(filter(_is_about_sizing, doubts_in(report)))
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


def _is_about_sizing(doubt: Doubt) -> bool:
    return {Figure.SPARE_GPUS, Figure.SAVING}.issuperset(doubt.figures)


def _print_doubts(doubts: Iterable[Doubt]) -> None:
    for doubt in doubts:
        print()
        print_wrapped(f"In doubt: {doubt.text}")


def _print_changes(scheduler: str, changes: Report, report: Report) -> None:
    """Print how delays would change by tier, by size, and for the teams most affected."""
    teams = worst_first(changes["by_team"])
    unlisted = len(teams) - 2 * _TEAMS_AT_EACH_END
    if unlisted > 0:
        teams = teams[:_TEAMS_AT_EACH_END] + teams[-_TEAMS_AT_EACH_END:]
    groups = [(f"tier {tier}", change) for tier, change in changes["by_tier"].items()]
    groups += changes["by_size"].items()
    groups += [(f"team {team}", change) for team, change in teams]
    title = "Mean delay"
    if is_doubted(doubts_in(report), Figure.GAIN, scheduler):
        title += " (in doubt)"
    headers = [title, "jobs>", "today>", f"{plain(scheduler)}>", "sooner>", "later>", ""]
    print_table(headers, (_change_row(name, change, report) for name, change in groups))
    if unlisted > 0:
        print(f"... and {unlisted} teams between, which --json and --html list.")


def _change_row(title: str, change: Report, report: Report) -> list[str | None]:
    means = (change["mean_before_s"], change["mean_after_s"])
    return [
        title,
        f"{change['jobs']:,}",
        *(None if mean is None else show_duration(mean) for mean in means),
        f"{change['sooner']:,}",
        f"{change['later']:,}",
        wording.note_on_change(change, report),
    ]
