"""`giveway doctor` checks that this machine can run jobs, and says what to do if it cannot."""

import asyncio
from argparse import ArgumentParser, Namespace

import msgspec

from giveway._cli.options.remembered import refusal_of_options
from giveway._cli.options.values import add_json
from giveway._cli.printing.output import print_json, print_wrapped
from giveway._drivers.local.doctor.check import Check, Outcome
from giveway._drivers.local.doctor.examination import examine
from giveway._protocol.home import find_home
from giveway._protocol.units import count_of

EXAMPLES = ["giveway doctor", "giveway doctor --json > doctor.json"]

_OUTCOME_WIDTH = 9
_SUBJECT_WIDTH = 18


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "It changes nothing, and prints nothing secret. It exits with 1 if a check fails."
    )
    add_json(parser)


def main(arguments: Namespace) -> int:
    home = find_home()
    examination = asyncio.run(examine(home, refusal_of_options(home)))
    if arguments.json:
        print_json(msgspec.to_builtins(examination))
    else:
        versions = (f"{name} {value}" for name, value in examination.versions.items() if value)
        print_wrapped(", ".join(versions))
        print()
        for check in examination.checks:
            _print_check(check)
        print(f"\n{_summarise(examination.checks)}")
    return 0 if examination.ok else 1


def _print_check(check: Check) -> None:
    outcome = check.outcome.upper() if check.advice else check.outcome
    subject = check.kind if check.gpu is None else f"GPU {check.gpu} {check.kind}"
    start = f"{outcome:<{_OUTCOME_WIDTH}}{subject:<{_SUBJECT_WIDTH}}"
    margin = " " * len(start)
    print_wrapped(check.found, start, margin)
    if check.advice:
        print_wrapped(check.advice, margin)


def _summarise(checks: list[Check]) -> str:
    failures = sum(check.outcome is Outcome.FAILED for check in checks)
    warnings = sum(check.outcome is Outcome.WARNING for check in checks)
    verdict = f"{count_of(failures, 'check')} failed" if failures else "No check failed"
    return f"{verdict}, with {count_of(warnings, 'warning')}." if warnings else f"{verdict}."
