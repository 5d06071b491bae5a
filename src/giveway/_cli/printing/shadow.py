"""This module prints a shadow report."""

from giveway._cli.printing.output import print_table, print_wrapped
from giveway._service.reports import Report
from giveway._service.shadow import wording

_ROWS_SHOWN = 10


def print_shadow_report(report: Report) -> None:
    print_wrapped(f"Shadow mode on {wording.title_of(report)}, {wording.period_of(report)}.")
    print("Giveway only watched. None of this happened.\n")
    for sentence in report["summary"]:
        print_wrapped(sentence)
    print()
    for sentence in filter(None, [*wording.coverage_of(report), wording.price_note(report)]):
        print_wrapped(sentence)
    for table in wording.tables_of(report, _ROWS_SHOWN):
        print()
        print_wrapped(f"{table.title}. {table.note}")
        headers = [header.upper() for header in table.headers]
        print_table(headers, table.rows, wrap_last=headers[-1] == "WHY")
        if table.left_out:
            print(f"... and {table.left_out:,} more, which are in the totals. --json lists them.")
    print("\nWhat shadow mode cannot know:")
    for limit in report["limits"]:
        print_wrapped(limit, "- ", "  ")
