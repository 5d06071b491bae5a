"""Slurm's accounts as teams, and its QOS as tiers."""

import itertools
import re
from typing import Any

from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration
from giveway._sources.files.text_file import TextFile
from giveway._sources.slurm.tres import gpus_by_model, parse_amounts
from giveway.whatif._quotas.draft import Draft, by_model, check_size

_HOW = (
    "Export them with: sacctmgr -P show assoc format=Account,ParentName,User,Partition,Share,"
    "GrpTRES,GrpTRESMins,GrpJobs,MaxTRES,MaxJobs,MaxWall,QOS; sacctmgr -P show qos"
)
_OF_ACCOUNTS = ("Cluster", "Account", "ParentName", "User", "Share", "GrpTRES", "QOS")
_OF_QOS = ("Name", "Priority", "MaxWall", "ID", "Descr")
_OTHER_NAMES = {"Par Name": "ParentName", "Fairshare": "Share", "FairShare": "Share"}
_UNSET = ("", "00:00:00", "cluster", "1.000000")
_MOST_LINES = 200_000
_WHOLE_NUMBER = re.compile("[0-9]{1,10}")

_Row = dict[str, str]


def is_sacctmgr(file: TextFile) -> bool:
    header = file.head.partition("\n")[0][:5000]
    own = r"\b(Grp|Max)TRES|\bAccount\b.*\b(Share|Par(ent)? ?Name)\b|^\s*Name\W+Priority"
    return re.search(own, header) is not None and "submit" not in header.lower().split(",")


class SlurmLimits:
    def __init__(self) -> None:
        self._associations: list[_Row] = []
        self._qos: list[_Row] = []

    def read(self, file: TextFile) -> None:
        """The two listings may follow each other."""
        header: list[str] = []
        for number, line in enumerate(file.lines(), start=1):
            if number > _MOST_LINES:
                file.fail(f"it has more than {_MOST_LINES:,} lines. List fewer accounts or users.")
            cells = [cell.strip() for cell in line.split("|")]
            if len(cells) > 1 and ("Account" in cells or {"Name", "Priority"} <= set(cells)):
                header = [_OTHER_NAMES.get(cell, cell) for cell in cells]
            elif any(cells):
                if len(cells) != len(header):
                    file.fail(f"this is not a whole row of sacctmgr -P. {_HOW}", number)
                row = dict(zip(header, cells, strict=True))
                (self._associations if "Account" in row else self._qos).append(row)

    def write(self, draft: Draft) -> None:
        if self._associations:
            draft.sources.append("Slurm's accounts")
            self._write_teams(draft)
        if self._qos:
            draft.sources.append("Slurm's QOS")
            self._write_tiers(draft)
        elif any("," in row.get("QOS", "") for row in self._associations):
            draft.drop("who may use which QOS, since no list of QOS was given", "the accounts")

    def _write_teams(self, draft: Draft) -> None:
        if len({row.get("Cluster") for row in self._associations}) > 1:
            raise ValueError("the accounts are of several clusters. Add: where cluster=NAME")
        if "ParentName" not in self._associations[0]:
            draft.drop("the tree, since the listing has no ParentName", "the accounts")
        accounts = {row["Account"]: row for row in self._associations if not row.get("User")}
        for name, row in accounts.items():
            _drop_columns(row, _OF_ACCOUNTS, name, draft)
            team = _team(row, draft)
            if name != "root":
                draft.teams[name] = team
            elif team["limit"] is not None:
                draft.drop("GrpTRES", name)
        users: dict[str, dict[str, None]] = {}
        for row in (row for row in self._associations if row.get("User")):
            name, account = row["Account"], accounts.get(row["Account"], {})
            if name != "root":
                users.setdefault(name, {})[row["User"]] = None
            own = {k: v for k, v in row.items() if v != account.get(k) or k == "GrpTRES"}
            for key, value in own.items():
                if value and key != "User" and (key != "Share" or value not in ("1", "parent")):
                    draft.drop(f"a user's own {key}", f"{row['User']} in {name}")
        for name, members in users.items():
            draft.teams.setdefault(name, {})["users"] = list(members)
        draft.remarks.append(
            "Slurm has limits and shares, but no guarantees. 'giveway quotas' on a history "
            "suggests some."
        )

    def _write_tiers(self, draft: Draft) -> None:
        def priority(row: _Row) -> int:
            if not _WHOLE_NUMBER.fullmatch(text := row["Priority"] or "0"):
                raise ValueError(f"the priority {quoted(text)} is not a whole number. {_HOW}")
            return -int(text)

        check_size(tiers=len(set(map(priority, self._qos))))
        for _, group in itertools.groupby(sorted(self._qos, key=priority), key=priority):
            rows = sorted(group, key=lambda row: row["Name"] != "normal")
            names, walls = [row["Name"] for row in rows], {row.get("MaxWall") for row in rows}
            for row in rows:
                _drop_columns(row, _OF_QOS, f"QOS {row['Name']}", draft)
            if len(walls) > 1:
                draft.drop("MaxWall, which differs among QOS of one priority", ", ".join(names))
            wall = walls.pop() if len(walls) == 1 else None
            draft.tiers[names[0]] = {
                "protected": False,
                "priority_classes": names,
                "teams": self._allowed(names, draft),
                "max_time_limit": f"{parse_duration(wall) / 3600:.10g}h" if wall else None,
            }
        lowest = list(draft.tiers)[-1]
        if draft.tiers[lowest].pop("teams") is not None:
            draft.drop("who may use the lowest tier, which has to be open to all", f"QOS {lowest}")
        draft.default_tier = "normal" if "normal" in draft.tiers else list(draft.tiers)[-1]
        draft.remarks.append(
            "Each priority of QOS is a tier. Here a tier may preempt lower ones, whatever Slurm's "
            "Preempt says, and none is protected."
        )

    def _allowed(self, names: list[str], draft: Draft) -> list[str] | None:
        """A parent would grant its children the tier, so only teams without children are named."""
        parents = {team.get("parent") for team in draft.teams.values()}
        rows = [row for row in self._associations if row["Account"] in draft.teams]
        allowed = {r["Account"] for r in rows if set(names) & set(r.get("QOS", "").split(","))}
        if not any(row.get("QOS") for row in rows) or allowed >= draft.teams.keys() - parents:
            return None
        for parent in sorted(allowed & parents):
            if draft.teams[parent].get("users"):
                draft.drop(f"QOS {names[0]} for an account but not all below it", parent)
        return sorted(allowed - parents)


def _team(row: _Row, draft: Draft) -> dict[str, Any]:
    name, amounts, share = (
        row["Account"],
        parse_amounts(row.get("GrpTRES", "")),
        row.get("Share", ""),
    )
    gpus = gpus_by_model(amounts)
    for resource in amounts:
        if resource.partition(":")[0] != "gres/gpu" or ("" in gpus and ":" in resource):
            draft.drop(f"GrpTRES {resource}", name)
    weight = int(share) if _WHOLE_NUMBER.fullmatch(share) else 0
    if share and not weight:
        draft.drop(f"a share of '{share}'", name)
    return {
        "parent": None if row.get("ParentName") == "root" else row.get("ParentName") or None,
        "limit": gpus.get("", by_model(gpus)) if gpus else None,
        "weight": weight if weight > 1 else None,
    }


def _drop_columns(row: _Row, carried: tuple[str, ...], whose: str, draft: Draft) -> None:
    draft.drop_others({k: v for k, v in row.items() if v not in _UNSET}, carried, whose, "")
