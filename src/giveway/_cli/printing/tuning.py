"""This module prints what `giveway simulate --tune` found."""

from typing import Any

from giveway._cli.printing.output import print_table, print_wrapped
from giveway.whatif._tuning import wording


def print_tuning(tuning: dict[str, Any]) -> None:
    """Print the evidence, and then the verdict, which is thus what stays on the screen."""
    print("\nThe search for a better policy:")
    print_wrapped(f"{wording.describe_method(tuning)} {wording.VARIANT_DEFINITION}")
    if tuning["trade_off"]:
        print()
        headers = ["Policy", "mean delay>", "work redone>", ""]
        print_table(headers, wording.trade_off_rows(tuning), wrap_last=True)
        print_wrapped(wording.describe_trade_off(tuning))
    if tuning["rejected"]:
        print("\nPut to the proof, and refused:")
    for trial in tuning["rejected"]:
        print_wrapped(wording.describe_rejection(trial), indent="- ", hanging="  ")
    if tuning["changes"]:
        print("\nWhat changed, and why:")
    for trial in tuning["changes"]:
        for key in trial["keys"]:
            print_wrapped(wording.describe_key(key), indent="- ", hanging="  ")
        print_wrapped(wording.describe_reason(trial), indent="  ")
    if tuning["unproven"]:
        print(f"\n{wording.UNPROVEN_TITLE}:")
        print_wrapped(wording.describe_unproven(tuning["unproven"]), indent="- ", hanging="  ")
    if check := tuning["check"]:
        print()
        headers = ["On the rest of the history", "yours>", f"{wording.checked_policy(tuning)}>", ""]
        print_table(headers, wording.check_rows(check))
        print_wrapped(wording.describe_check(check))
    for paragraph in (*tuning["notes"], wording.describe_verdict(tuning)):
        print()
        print_wrapped(paragraph)
