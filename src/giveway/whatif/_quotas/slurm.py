"""This module turns Slurm's accounts into teams, and its QOS into tiers."""

import itertools
import re

from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration
from giveway._slurm.tres import gpus_by_model, parse_amounts
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.wrong_files import SACCTMGR_COMMAND
from giveway.whatif._quotas.draft import Draft, Settings, by_model, check_size

_HOW_TO_EXPORT = f"Export them with: {SACCTMGR_COMMAND}"
_HEADER = re.compile(
    r"\b(Grp|Max)TRES|\bAccount\b.*\b(Share|Par(ent)? ?Name)\b|^\s*Name\W+Priority"
)
_MAX_HEADER_LENGTH = 5000
_MAX_LINES = 200_000
_COLUMN_ALIASES = {"Par Name": "ParentName", "Fairshare": "Share", "FairShare": "Share"}
_CARRIED_ACCOUNT_COLUMNS = ("Cluster", "Account", "ParentName", "User", "Share", "GrpTRES", "QOS")
_CARRIED_QOS_COLUMNS = ("Name", "Priority", "MaxWall", "ID", "Descr")
_DEFAULT_VALUES = ("", "00:00:00", "cluster", "1.000000")
_WHOLE_NUMBER = re.compile("[0-9]{1,10}")
_ROOT_ACCOUNT = "root"
_DEFAULT_QOS = "normal"

_Row = dict[str, str]
"""One line of a listing, by column."""


def is_sacctmgr(file: TextFile) -> bool:
    header = file.head.partition("\n")[0][:_MAX_HEADER_LENGTH]
    is_job_history = "submit" in header.lower().split(",")
    return _HEADER.search(header) is not None and not is_job_history


class SlurmListings:
    """This collects the rows of `sacctmgr show assoc` and `sacctmgr show qos`."""

    def __init__(self) -> None:
        self._associations: list[_Row] = []
        self._qos: list[_Row] = []

    def read(self, file: TextFile) -> None:
        """Read a file that has either listing, or one after the other."""
        header: list[str] = []
        for number, line in enumerate(file.lines(), start=1):
            if number > _MAX_LINES:
                file.fail(f"it has more than {_MAX_LINES:,} lines. List fewer accounts or users.")
            cells = [cell.strip() for cell in line.split("|")]
            if not any(cells):
                continue
            if _is_header(cells):
                header = [_COLUMN_ALIASES.get(cell, cell) for cell in cells]
                continue
            if len(cells) != len(header):
                file.fail(f"this is not a whole row of sacctmgr -P. {_HOW_TO_EXPORT}", number)
            row = dict(zip(header, cells, strict=True))
            if "Account" in row:
                self._associations.append(row)
            else:
                self._qos.append(row)

    def add_to(self, draft: Draft) -> None:
        if self._associations:
            draft.sources.append("Slurm's accounts")
            _add_teams(self._associations, draft)
        if self._qos:
            draft.sources.append("Slurm's QOS")
            _add_tiers(self._qos, self._associations, draft)
        elif any("," in row.get("QOS", "") for row in self._associations):
            draft.drop("who may use which QOS, since no list of QOS was given", "all accounts")


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and ("Account" in cells or ("Name" in cells and "Priority" in cells))


def _add_teams(associations: list[_Row], draft: Draft) -> None:
    if len({row.get("Cluster") for row in associations}) > 1:
        raise ValueError("the accounts are from several clusters. Add: where cluster=NAME")
    if "ParentName" not in associations[0]:
        draft.drop("the hierarchy, since the listing has no ParentName", "all accounts")

    accounts = {row["Account"]: row for row in associations if not row.get("User")}
    for name, row in accounts.items():
        _drop_other_columns(row, _CARRIED_ACCOUNT_COLUMNS, name, draft)
        team = _team_of(row, draft)
        if name != _ROOT_ACCOUNT:
            draft.teams[name] = team
        elif team["limit"] is not None:
            draft.drop("GrpTRES", name)

    # A user has a row for each partition, so each account's users are an ordered set.
    users_by_account: dict[str, dict[str, None]] = {}
    for row in associations:
        if not row.get("User"):
            continue
        _drop_settings_of_user(row, accounts.get(row["Account"], {}), draft)
        if row["Account"] != _ROOT_ACCOUNT:
            users_by_account.setdefault(row["Account"], {})[row["User"]] = None
    for name, users in users_by_account.items():
        draft.teams.setdefault(name, {})["users"] = list(users)
    draft.comments.append(
        "Slurm has limits and shares, but no guarantees. To have some suggested, run "
        "'giveway quotas' on a history."
    )


def _team_of(account: _Row, draft: Draft) -> Settings:
    name = account["Account"]
    amounts = parse_amounts(account.get("GrpTRES", ""))
    gpus = gpus_by_model(amounts)
    # A limit is either a total or by model. If Slurm has both, the total is kept.
    has_total = "" in gpus
    for resource in amounts:
        base_name, colon, _ = resource.partition(":")
        if base_name != "gres/gpu" or (has_total and colon):
            draft.drop(f"GrpTRES {resource}", name)
    limit = None
    if gpus:
        limit = gpus[""] if has_total else by_model(gpus)

    share = account.get("Share", "")
    weight = int(share) if _WHOLE_NUMBER.fullmatch(share) else 0
    if share and not weight:
        draft.drop(f"a share of '{share}'", name)
    parent = account.get("ParentName", "")
    return {
        "parent": None if parent in ("", _ROOT_ACCOUNT) else parent,
        "limit": limit,
        "weight": weight if weight > 1 else None,
    }


def _drop_settings_of_user(user: _Row, account: _Row, draft: Draft) -> None:
    """Drop whatever is set for one user, since a policy has settings only for teams."""
    for column, value in user.items():
        # A user's row repeats the account's values, except for GrpTRES, which is never inherited.
        is_inherited = value == account.get(column) and column != "GrpTRES"
        is_default_share = column == "Share" and value in ("1", "parent")
        if value and column != "User" and not is_inherited and not is_default_share:
            draft.drop(f"a user's own {column}", f"{user['User']} in {user['Account']}")


def _add_tiers(qos: list[_Row], associations: list[_Row], draft: Draft) -> None:
    """Add a tier for each priority, the highest first. It has the name of one of its QOS."""
    check_size(tiers=len({_priority_of(row) for row in qos}))
    by_priority = sorted(qos, key=_priority_of, reverse=True)
    for _, group in itertools.groupby(by_priority, key=_priority_of):
        rows = sorted(group, key=lambda row: row["Name"] != _DEFAULT_QOS)
        draft.tiers[rows[0]["Name"]] = _tier_of(rows, associations, draft)

    lowest = list(draft.tiers)[-1]
    if draft.tiers[lowest].pop("teams") is not None:
        draft.drop("who may use the lowest tier, which has to be open to all", f"QOS {lowest}")
    draft.default_tier = _DEFAULT_QOS if _DEFAULT_QOS in draft.tiers else lowest
    draft.comments.append(
        "Each QOS priority becomes a tier. A tier may preempt lower ones, whatever Slurm's "
        "Preempt says, and no tier is protected."
    )


def _priority_of(qos: _Row) -> int:
    text = qos["Priority"] or "0"
    if not _WHOLE_NUMBER.fullmatch(text):
        raise ValueError(f"the priority {quoted(text)} is not a whole number. {_HOW_TO_EXPORT}")
    return int(text)


def _tier_of(qos: list[_Row], associations: list[_Row], draft: Draft) -> Settings:
    """Return the tier for the QOS of one priority."""
    names = [row["Name"] for row in qos]
    for row in qos:
        _drop_other_columns(row, _CARRIED_QOS_COLUMNS, f"QOS {row['Name']}", draft)

    max_time_limit = None
    max_wall = qos[0].get("MaxWall")
    if any(row.get("MaxWall") != max_wall for row in qos):
        draft.drop("MaxWall, which differs among QOS of the same priority", ", ".join(names))
    elif max_wall:
        max_time_limit = f"{parse_duration(max_wall) / 3600:.10g}h"
    return {
        "protected": False,
        "priority_classes": names,
        "teams": _teams_allowed(names, associations, draft),
        "max_time_limit": max_time_limit,
    }


def _teams_allowed(
    qos_names: list[str], associations: list[_Row], draft: Draft
) -> list[str] | None:
    """Return the teams that may use any of some QOS, or None if all may.

    A parent would grant the tier to all its children, so only teams without children are named.
    """
    rows = [row for row in associations if row["Account"] in draft.teams]
    if not any(row.get("QOS") for row in rows):
        return None
    wanted = set(qos_names)
    allowed = {row["Account"] for row in rows if wanted & set(row.get("QOS", "").split(","))}
    parents = {team.get("parent") for team in draft.teams.values()}
    leaves = draft.teams.keys() - parents
    if leaves <= allowed:
        return None
    for parent in sorted(allowed & parents):
        if draft.teams[parent].get("users"):
            draft.drop(f"QOS {qos_names[0]} for an account but not for all below it", parent)
    return sorted(allowed - parents)


def _drop_other_columns(row: _Row, carried: tuple[str, ...], owner: str, draft: Draft) -> None:
    stated = {column: value for column, value in row.items() if value not in _DEFAULT_VALUES}
    draft.drop_other_keys(stated, carried, owner)
