"""This module writes an export as a shell script, for an admin to read and then to run."""

import textwrap
from collections.abc import Iterable, Iterator
from importlib import resources

from giveway._policy.slurm import ROOT_ACCOUNT
from giveway.whatif._export.accounting import Account, Settings
from giveway.whatif._export.differences import Kind
from giveway.whatif._export.export import Export
from giveway.whatif._export.slurm_conf import BILLING_WEIGHTS

_WIDTH = 100
_HEADINGS = {
    Kind.LOST: "What Slurm cannot express",
    Kind.APPROXIMATE: "What Slurm only comes near",
    Kind.SERVED: "What 'giveway serve --slurm' keeps",
}
_INTRODUCTION = (
    "These are the Slurm settings that come nearest to the policy in {source}. Read them, and run "
    "this script as a Slurm administrator. It deletes no account, user or QOS, and may be run "
    "again. It does not change slurm.conf, but ends by printing the lines for that."
)
_CONF_ADVICE = (
    "Put these lines in slurm.conf, in place of any with the same keys, and restart slurmctld. "
    "Where a value is a list, keep the items that you have."
)


def script_of(export: Export, source: str) -> str:
    """Return the script. `source` is the name of the policy's file."""
    functions = resources.files(__package__).joinpath("functions.sh").read_text()
    lines = ["#!/bin/sh", *_header(export, source), "", functions, *_steps(export)]
    return "".join(f"{line}\n" for line in lines)


def _header(export: Export, source: str) -> Iterator[str]:
    yield from _comment(_INTRODUCTION.format(source=source))
    yield from ("#", "# Before you run it:")
    for caution in export.cautions:
        yield from _comment(caution, "- ")
    for kind, heading in _HEADINGS.items():
        if differences := [each for each in export.differences if each.kind is kind]:
            yield from ("#", f"# {heading}:")
        for difference in differences:
            yield from _comment(f"{', '.join(difference.keys)}: {difference.reason}", "- ")


def _steps(export: Export) -> Iterator[str]:
    yield "# The policy begins here."
    yield _call("begin", *export.slurm_conf["AccountingStorageTRES"].split(","))
    yield from _section(
        "Tiers, from the lowest up. A value of -1 is no limit.",
        (_call("qos", qos.name, *_words(qos.settings)) for qos in export.qos),
    )
    accounts = _parents_first(export.accounts)
    yield from _section(
        "Teams: the name, parent, share, limits, tiers and default tier of each.",
        map(_account, accounts),
    )
    yield from _section("Members.", _members(export.accounts))
    yield from _section(
        "Who may use which tier, in the accounts that were there before.", _access(export, accounts)
    )
    yield from _section("The limits of users.", _user_limits(export))
    yield from _section(
        "Reservations and maintenance.",
        (_call("reserve", each.name, *_words(each.settings)) for each in export.reservations),
    )
    tiers = ",".join(qos.name for qos in export.qos)
    yield from ("", _call("report", tiers, ",".join(account.name for account in accounts)))
    yield from ("", "cat <<'END'", "", *_comment(_CONF_ADVICE), *_words(export.slurm_conf))
    yield from _comment(f"So that fair share counts GPUs, add to each partition: {BILLING_WEIGHTS}")
    yield from ("END", "end")


def _parents_first(accounts: list[Account]) -> list[Account]:
    parents = {account.name: account.parent for account in accounts}

    def depth(name: str | None) -> int:
        return 0 if name is None else 1 + depth(parents[name])

    return sorted(accounts, key=lambda account: depth(account.name))


def _account(account: Account) -> str:
    place = (account.name, account.parent or "", str(account.share), account.limits)
    return _call("account", *place, ",".join(account.allowed_qos), account.default_qos or "")


def _members(accounts: list[Account]) -> Iterator[str]:
    # As in the policy, a team that names a user goes before one that names their group.
    for account in accounts:
        if account.users:
            yield _call("users", account.name, ",".join(account.users))
    for account in accounts:
        yield from (_call("group", account.name, group) for group in account.groups)


def _access(export: Export, parents_first: list[Account]) -> Iterator[str]:
    """Slurm insists at each step that everyone may use their default QOS. Hence the order."""
    if export.qos_open_to_all:
        yield _call("set_account", ROOT_ACCOUNT, f"QOS+={','.join(export.qos_open_to_all)}")
    for account in parents_first:
        if account.allowed_qos:
            yield _call("access", account.name, f"QOS+={','.join(account.allowed_qos)}")
    for account in reversed(parents_first):
        if account.default_qos:
            yield _call("access", account.name, f"DefaultQOS={account.default_qos}")
    for account in parents_first:
        if account.denied_qos:
            yield _call("access", account.name, f"QOS-={','.join(account.denied_qos)}")


def _user_limits(export: Export) -> Iterator[str]:
    if export.default_user_limits and export.accounts:
        everyone = f"account={','.join(account.name for account in export.accounts)}"
        yield _call("limit_users", everyone, *_words(export.default_user_limits))
    for user, limits in export.user_limits.items():
        yield _call("limit_users", f"user={user}", *_words(limits))


def _section(title: str, calls: Iterable[str]) -> list[str]:
    lines = list(calls)
    return ["", f"# {title}", *lines] if lines else []


def _words(settings: Settings) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _call(function: str, *arguments: str) -> str:
    """Return a call with every argument in quotes, on as many lines as it needs."""
    lines = [function]
    for argument in arguments:
        word = "'" + argument.replace("'", "'\\''") + "'"
        if len(lines[-1]) + len(word) > _WIDTH - len("  \\"):
            lines.append("   ")
        lines[-1] += f" {word}"
    return " \\\n".join(lines)


def _comment(text: str, bullet: str = "") -> list[str]:
    # A line break in a name would end the comment, and begin a command.
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return textwrap.wrap(
        printable,
        _WIDTH,
        initial_indent=f"# {bullet}",
        subsequent_indent="# " + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
