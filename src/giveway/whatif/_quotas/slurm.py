"""This module reads Slurm's saved settings, and turns its accounts into teams."""

import re

from giveway._model.mig import parse_profile
from giveway._policy.schema import MAX_USERS
from giveway._policy.slurm import ROOT_ACCOUNT
from giveway._protocol.units import parse_duration
from giveway._slurm.reservations import fields_of
from giveway._slurm.tres import gpus_by_model, parse_amounts
from giveway._sources.files.text_file import TextFile
from giveway._sources.history.wrong_files import SACCTMGR_COMMAND
from giveway.whatif._quotas.draft import Draft, Settings, as_duration, by_model
from giveway.whatif._quotas.slurm_dump import DUMP_LINE, Dump, Row
from giveway.whatif._quotas.slurm_reservations import add_reservations
from giveway.whatif._quotas.slurm_tiers import WHOLE_NUMBER, add_tiers, drop_other_columns

_HOW_TO_EXPORT = f"Export them with: {SACCTMGR_COMMAND}"
_FIRST_LINE = re.compile(
    r"\b(Grp|Max)TRES|\bAccount\b.*\b(Share|Par(ent)? ?Name)\b|^\s*Name\W+(Priority|Descr)"
    r"|^(ReservationName=|No reservations|PriorityDecayHalfLife|Configuration data as of)"
)
_HAS_DUMP = re.compile(r"^ *(Cluster|Parent|Account|QOS) - \S", re.MULTILINE | re.IGNORECASE)
_HALF_LIFE = re.compile(r"PriorityDecayHalfLife *= *(\S+)")
_MAX_HEADER_LENGTH = 5000
_MAX_LINES = 200_000
_COLUMN_ALIASES = {"Par Name": "ParentName", "Fairshare": "Share", "FairShare": "Share"}
_CARRIED_ACCOUNT_COLUMNS = ("Cluster", "Account", "ParentName", "User", "Share", "GrpTRES", "QOS")
_USER_LIMITS = ("GrpTRES", "GrpJobs")


def is_sacctmgr(file: TextFile) -> bool:
    lines = (line.strip() for line in file.head.splitlines())
    first = next(filter(_has_content, lines), "")[:_MAX_HEADER_LENGTH]
    is_job_history = "submit" in first.lower().split(",")
    is_known = _FIRST_LINE.search(first) or _HAS_DUMP.search(file.head)
    return bool(is_known) and not is_job_history


def _has_content(line: str) -> bool:
    return bool(line.strip("| \t")) and not line.startswith("#")


class SlurmListings:
    """This collects what sacctmgr shows or dumps, and scontrol's reservations and settings."""

    def __init__(self) -> None:
        self._associations: list[Row] = []
        self._qos: dict[str, Row] = {}
        self._reservations: list[Row] = []
        self._half_life: str | None = None

    def read(self, file: TextFile) -> None:
        """Read a file that has any of them, or several, one after the other."""
        dump = Dump()
        header: list[str] = []
        within = ""
        for number, whole_line in enumerate(file.lines(), start=1):
            if number > _MAX_LINES:
                file.fail(f"it has more than {_MAX_LINES:,} lines. List fewer accounts or users.")
            line = whole_line.strip()
            if not _has_content(line) or line.startswith("No reservations"):
                continue
            cells = [cell.strip() for cell in line.split("|")]
            if DUMP_LINE.match(line):
                try:
                    dump.add(line)
                except ValueError as error:
                    file.fail(str(error), number)
            elif line.startswith("ReservationName="):
                within = "a reservation"
                self._reservations.append(fields_of(line))
            elif half_life := _HALF_LIFE.fullmatch(line):
                self._half_life = half_life[1]
            elif line.startswith("Configuration data as of"):
                within = "the settings"
            elif _is_header(cells):
                within = "a listing"
                header = [_COLUMN_ALIASES.get(cell, cell) for cell in cells]
            elif within == "a reservation" and whole_line[0].isspace():
                self._reservations[-1] |= fields_of(line)
            elif within == "a listing" and len(cells) == len(header):
                self._add_row(dict(zip(header, cells, strict=True)))
            elif within != "the settings":
                problem = "this is neither a whole row of sacctmgr -P nor a line of its dump."
                file.fail(f"{problem} {_HOW_TO_EXPORT}", number)
        for row in (*dump.associations, *dump.qos):
            self._add_row(row)

    def _add_row(self, row: Row) -> None:
        if "Account" in row:
            self._associations.append(row)
        elif "Name" in row:
            # A QOS's description is in a listing of its own.
            self._qos.setdefault(row["Name"], {}).update(row)

    def add_to(self, draft: Draft) -> None:
        if self._associations:
            draft.sources.append("Slurm's accounts")
            _add_teams(self._associations, draft, has_qos=bool(self._qos))
        if self._qos:
            draft.sources.append("Slurm's QOS")
            add_tiers(list(self._qos.values()), self._associations, draft)
        elif any("," in row.get("QOS", "") for row in self._associations):
            draft.drop("who may use which QOS, since no list of QOS was given", "all accounts")
        if self._reservations:
            add_reservations(self._reservations, draft)
        if self._half_life:
            if seconds := parse_duration(self._half_life):
                draft.fair_share["half_life"] = as_duration(seconds)
            else:
                draft.drop("use that is never forgotten", "PriorityDecayHalfLife")


def _is_header(cells: list[str]) -> bool:
    is_of_qos = "Name" in cells and ("Priority" in cells or "Descr" in cells)
    return len(cells) > 1 and ("Account" in cells or is_of_qos)


def _add_teams(associations: list[Row], draft: Draft, *, has_qos: bool) -> None:
    if len({row["Cluster"] for row in associations if row.get("Cluster")}) > 1:
        raise ValueError("the accounts are from several clusters. Add: where cluster=NAME")
    accounts = {row["Account"]: row for row in associations if not row.get("User")}
    if "ParentName" not in next(iter(accounts.values()), associations[0]):
        draft.drop("the hierarchy, since the listing has no ParentName", "all accounts")

    carried = (*_CARRIED_ACCOUNT_COLUMNS, *(["Def QOS"] if has_qos else []))
    for name, row in accounts.items():
        drop_other_columns(row, carried, name, draft)
        if name != ROOT_ACCOUNT:
            draft.teams[name] = _team_of(row, draft)
        elif row.get("GrpTRES"):
            draft.drop("GrpTRES", name)

    # A user has a row for each partition, so each account's users are an ordered set.
    users_by_account: dict[str, dict[str, None]] = {}
    rows_by_user: dict[str, list[Row]] = {}
    for row in associations:
        if row.get("User"):
            rows_by_user.setdefault(row["User"], []).append(row)
            if row["Account"] != ROOT_ACCOUNT:
                users_by_account.setdefault(row["Account"], {})[row["User"]] = None
    for name, users in users_by_account.items():
        draft.teams.setdefault(name, {})["users"] = list(users)
    places = {name: place for place, name in enumerate(draft.teams)}
    for user, rows in rows_by_user.items():
        has_limits = _add_limits_of_user(user, rows, draft)
        first_team = min((row["Account"] for row in rows), key=lambda n: places.get(n, len(places)))
        for row in rows:
            expected = accounts.get(row["Account"], {}) | {"DefaultAccount": first_team}
            _drop_settings_of_user(row, expected, draft, has_limits=has_limits)
    draft.comments.append(
        "Slurm has limits and shares, but no guarantees. To have some suggested, run "
        "'giveway quotas' on a history."
    )


def _team_of(account: Row, draft: Draft) -> Settings:
    name = account["Account"]
    share = account.get("Share", "")
    weight = int(share) if WHOLE_NUMBER.fullmatch(share) else 0
    if share and not weight:
        draft.drop(f"a share of '{share}'", name)
    parent = account.get("ParentName", "")
    return {
        "parent": None if parent in ("", ROOT_ACCOUNT) else parent,
        **_limits_in(account.get("GrpTRES", ""), name, draft),
        "weight": weight if weight > 1 else None,
    }


def _limits_in(tres: str, owner: str, draft: Draft) -> Settings:
    """Return a GrpTRES as the limits of a team or a user."""
    amounts = parse_amounts(tres)
    gpus = gpus_by_model(amounts)
    slices = {model: gpus.pop(model) for model in list(gpus) if _is_mig_profile(model)}
    # A limit is either a total or by model. If Slurm has both, the total is kept.
    has_total = "" in gpus
    for resource, amount in amounts.items():
        base_name, _, model = resource.partition(":")
        is_of_gpus = base_name == "gres/gpu" and not (has_total and model and model in gpus)
        if not is_of_gpus and not (resource in ("cpu", "mem") and amount >= 1):
            draft.drop(f"GrpTRES {resource}", owner)
    mib = int(amounts.get("mem", 0))
    return {
        "limit": (gpus[""] if has_total else by_model(gpus)) if gpus else None,
        "cpu_limit": int(amounts.get("cpu", 0)) or None,
        "memory_limit": (f"{mib}M" if mib % 1024 else f"{mib // 1024}G") if mib else None,
        "mig_limit": slices or None,
    }


def _is_mig_profile(model: str) -> bool:
    try:
        parse_profile(model)
    except ValueError:
        return False
    return True


def _add_limits_of_user(user: str, rows: list[Row], draft: Draft) -> bool:
    """Add a user's limits if they are the same in all of their accounts. Return whether it did."""
    (tres, jobs), *others = {tuple(row.get(key, "") for key in _USER_LIMITS) for row in rows}
    if others or not (tres or jobs) or len(draft.users) >= MAX_USERS:
        return False
    if jobs and not WHOLE_NUMBER.fullmatch(jobs):
        return False
    if len(rows) > 1:
        draft.drop("a user's limits in each account, which become one for all", user)
    draft.users[user] = _limits_in(tres, user, draft) | {"job_limit": int(jobs) if jobs else None}
    return True


def _drop_settings_of_user(user: Row, expected: Row, draft: Draft, *, has_limits: bool) -> None:
    """Drop whatever else is set for one user, since a policy has such settings only for teams."""
    for column, value in user.items():
        # A user's row repeats the account's values, except for limits on a group of jobs.
        is_kept = has_limits if column in _USER_LIMITS else value == expected.get(column)
        is_default_share = column == "Share" and value in ("1", "parent")
        is_root = user["User"] == user["Account"] == ROOT_ACCOUNT and column == "AdminLevel"
        is_name = column in ("User", "Account", "Cluster")
        if value and not (is_name or is_kept or is_default_share or is_root):
            draft.drop(f"a user's own {column}", f"{user['User']} in {user['Account']}")
