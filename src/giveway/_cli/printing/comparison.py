"""A comparison of schedulers, for the terminal."""

from giveway._cli.printing.output import plain, print_table, remark, say
from giveway._protocol.units import show_duration
from giveway.whatif import _wording as wording
from giveway.whatif._wording import Report

_TEAMS_AT_EACH_END = 5


def print_comparison(report: Report, *, is_cut: bool) -> None:
    results = report["results"]
    say(f"Read as {report['history']['format']}: {wording.describe_history(report)}")
    for said in wording.describe_skipped(report):
        say(f"Left out: {said}.")
    say(f"{wording.DELAY_DEFINITION} {wording.describe_today(report) if report['today'] else ''}")
    print()
    lines = wording.table_rows(results, report["currency"], is_cut=is_cut)
    headers = ["", *(f"{plain(each['scheduler'])}>" for each in results)]
    print_table(headers, ([line.title, *line.cells] for line in lines))
    for name, changes in report["changes"].items():
        print()
        _print_changes(name, changes)
        print()
        say(wording.describe_changes(name, changes))
    for said in wording.cautions(report):
        say(said)


def _print_changes(name: str, changes: Report) -> None:
    teams, ends = wording.worst_first(changes["by_team"]), _TEAMS_AT_EACH_END
    shown = teams[:ends] + teams[max(ends, len(teams) - ends) :]
    groups = [(f"tier {tier}", each) for tier, each in changes["by_tier"].items()]
    groups += [*changes["by_size"].items(), *((f"team {team}", each) for team, each in shown)]
    rows = (
        [
            title,
            f"{each['jobs']:,}",
            *(show_duration(each[key]) for key in ("mean_before_s", "mean_after_s")),
            *(f"{each[key]:,}" for key in ("sooner", "later")),
            "worse off" * wording.is_worse_off(each),
        ]
        for title, each in groups
    )
    print_table(["Mean delay", "jobs>", "today>", f"{plain(name)}>", "sooner>", "later>", ""], rows)
    if len(shown) < len(teams):
        print(f"... and {len(teams) - len(shown)} teams between, which --json and --html list.")


def print_conclusion(report: Report) -> None:
    for name in report["smallest_fleet"]:
        print()
        say(wording.describe_savings(name, report))
    if wording.SIZING_HINT in report["summary"]:
        say(wording.SIZING_HINT)
    print("\nAssumed:")
    for said in report["assumptions"]:
        say(said, "- ", "  ")
    for note in report["notes"]:
        remark(f"note: {plain(note)}")
