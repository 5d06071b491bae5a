"""This module collects a policy's teams and tiers, and writes them out as commented YAML."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ruamel.yaml import YAML

from giveway._policy.load import parse_policy
from giveway._policy.schema import MAX_RESERVATIONS, MAX_TEAMS, MAX_TIERS
from giveway._protocol.errors import UserError

NO_NAMESPACES = "Queues name no namespaces. Give each team the namespaces whose pods may use it."
_LINE_WIDTH = 100
_LEAST_CPUS = 0.001

Settings = dict[str, Any]
"""A team or a tier, by the policy's own keys. Amounts are in GPUs, and None is left out."""

CLOSED_TIER: Settings = {"teams": [], "serve_past_cap": True}


class Draft:
    """A draft is a policy that is being written, with a list of what it cannot express."""

    def __init__(self) -> None:
        self.teams: dict[str, Settings] = {}
        self.tiers: dict[str, Settings] = {}
        self.default_tier: str | None = None
        self.team_defaults: Settings = {}
        self.users: dict[str, Settings] = {}
        self.reservations: dict[str, Settings] = {}
        self.preemption: Settings = {}
        self.fair_share: Settings = {}
        self.kubernetes: Settings = {}
        self.sources: list[str] = []
        """What it is made from, as in `Slurm's accounts`."""
        self.comments: list[str] = []
        # Each setting that is not carried over, with those that had it as an ordered set.
        self._dropped: dict[str, dict[str, None]] = defaultdict(dict)

    def drop(self, setting: str, owner: str) -> None:
        """Note that a setting of some queue, account or QOS is not carried over."""
        self._dropped[setting][owner] = None

    def drop_other_keys(
        self, fields: Any, carried: Collection[str], owner: str, prefix: str = ""
    ) -> None:
        """Drop every key of a mapping that has a value, and is not among those `carried`."""
        if not isinstance(fields, dict):
            return
        for key, value in fields.items():
            if key not in carried and value not in (None, "", {}, []):
                self.drop(f"{prefix}{key}", owner)

    def close_critical_tier(self) -> None:
        """Let no team use the built-in protected tier, to which no queue has granted a right."""
        if not self.tiers:
            self.tiers["critical"] = dict(CLOSED_TIER)
        if self.tiers.get("critical") == CLOSED_TIER:
            self.team_defaults["protected"] = 0
            self.comments.append(
                "No team may use the critical tier. To let one, add it to tiers.critical.teams and "
                "give it a cap, as in 'protected: 8'."
            )

    def limits_on(self, team: str, *, cpus: float | None, memory: float | None) -> Settings:
        """Return a queue's limits on CPUs and on bytes of memory, as the keys of its team."""
        limits: Settings = {}
        mib = math.ceil((memory or 0) / 2**20)
        if cpus:
            limits["cpu_limit"] = max(cpus, _LEAST_CPUS)
        if mib:
            limits["memory_limit"] = f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
        if 0 in (cpus, memory):
            self.drop("a limit of 0 on CPUs or memory", team)
        if limits:
            # Other schedulers admit a pod that requests none, so such pods must not be stranded.
            self.kubernetes["require_requests"] = False
        return limits

    def not_carried(self) -> list[str]:
        """Return a line for each dropped setting, as in `the quota of cpu (ads, search)`."""
        return [f"{setting} ({', '.join(owners)})" for setting, owners in self._dropped.items()]

    def text(self) -> str:
        """Return the policy's file. Raise UserError if it would not be a valid policy."""
        check_size(teams=len(self.teams), tiers=len(self.tiers))
        self._drop_missing_parents()
        body = self._yaml()
        parse_policy(body, "the generated policy")
        return self._header() + body

    def _drop_missing_parents(self) -> None:
        for name, team in self.teams.items():
            parent = team.get("parent")
            if parent and parent not in self.teams:
                del team["parent"]
                self.drop(f"the parent {parent}, which is not in the files", name)

    def _yaml(self) -> str:
        yaml = YAML(typ="safe", pure=True)
        yaml.default_flow_style = None
        yaml.width = _LINE_WIDTH
        yaml.representer.sort_base_mapping_type_on_output = False
        sections = {
            "tiers": self.tiers,
            "default_tier": self.default_tier,
            "team_defaults": self.team_defaults,
            "kubernetes": self.kubernetes,
            "preemption": self.preemption,
            "fair_share": self.fair_share,
            "teams": self.teams,
            "users": self.users,
            "reservations": self.reservations,
        }
        output = io.StringIO()
        yaml.dump({key: _tidied(value) for key, value in sections.items() if value}, output)
        return output.getvalue()

    def _header(self) -> str:
        comments = [f"Made from {' and '.join(self.sources)}.", *self.comments]
        if self._dropped:
            comments.append("Not carried over:")
            comments += (f"- {line}" for line in self.not_carried())
        lines = []
        for comment in comments:
            printable = "".join(filter(str.isprintable, comment))
            lines += textwrap.wrap(printable, _LINE_WIDTH - len("# "))
        return "".join(f"# {line}\n" for line in lines)


def check_size(*, teams: int = 0, tiers: int = 0, reservations: int = 0) -> None:
    """Refuse more of something than a policy may have. Call it before any slow work for each."""
    for count, limit, noun in (
        (teams, MAX_TEAMS, "teams"),
        (tiers, MAX_TIERS, "tiers"),
        (reservations, MAX_RESERVATIONS, "reservations"),
    ):
        if count > limit:
            raise UserError(
                f"that would make {count:,} {noun}, and a policy may have {limit:,}. "
                "Give only a part of the input."
            )


def by_model(amounts: Mapping[str, float]) -> float | dict[str, float]:
    """Return GPUs as a policy states them: by model if every model is named, or else one sum."""
    if not amounts or "" in amounts:
        return sum(amounts.values())
    return dict(amounts)


def as_duration(seconds: float) -> str:
    """Return a duration in the largest unit, up to hours, of which it is a whole number."""
    if seconds % 60 or not seconds:
        return f"{seconds:.0f}s"
    return f"{seconds / 60:.0f}m" if seconds % 3600 else f"{seconds / 3600:.0f}h"


def cap_guarantee(guarantee: float, limit: float | None, team: str, draft: Draft) -> float:
    """Return a guarantee that is no more than the limit, as a policy requires."""
    if limit is not None and guarantee > limit:
        draft.drop("the part of the guarantee that is above the limit", team)
        return limit
    return guarantee


def _tidied(value: Any) -> Any:
    """Return a value without Nones or needless decimals. It is a copy, so YAML makes no alias."""
    if isinstance(value, dict):
        return {key: _tidied(item) for key, item in value.items() if item is not None}
    if isinstance(value, float):
        return int(value) if value.is_integer() else round(value, 3)
    return list(value) if isinstance(value, list) else value
