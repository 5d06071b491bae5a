"""A policy in the making, with a list of what could not be put in it."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ruamel.yaml import YAML

from giveway._policy.load import MAX_TEAMS, MAX_TIERS, parse_policy
from giveway._protocol.errors import UserError


class Draft:
    """`teams` and `tiers` hold the policy's own keys, with amounts in GPUs."""

    def __init__(self) -> None:
        self.sources: list[str] = []
        self.teams: dict[str, dict[str, Any]] = {}
        self.tiers: dict[str, dict[str, Any]] = {}
        self.default_tier: str | None = None
        self.remarks: list[str] = []
        self._dropped: dict[str, dict[str, None]] = defaultdict(dict)

    def drop(self, what: str, whose: str) -> None:
        self._dropped[what][whose] = None

    def drop_others(self, stated: Any, carried: Collection[str], whose: str, path: str) -> None:
        for key, value in stated.items() if isinstance(stated, dict) else ():
            if key not in carried and value not in (None, "", {}, []):
                self.drop(f"{path}{key}", whose)

    def not_carried(self) -> list[str]:
        return [f"{what}, of {', '.join(whose)}" for what, whose in self._dropped.items()]

    def text(self) -> str:
        check_size(len(self.teams), len(self.tiers))
        for name, team in self.teams.items():
            if team.get("parent") and team["parent"] not in self.teams:
                self.drop(f"the parent {team.pop('parent')}, which is not in the files", name)
        stated = {"tiers": self.tiers, "default_tier": self.default_tier, "teams": self.teams}
        yaml, body = YAML(typ="safe", pure=True), io.StringIO()
        yaml.default_flow_style, yaml.width = None, 100
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.dump({key: _tidy(value) for key, value in stated.items() if value}, body)
        parse_policy(body.getvalue(), "the policy made from them")
        comments = [f"Made from {' and '.join(self.sources)}.", *self.remarks]
        if self._dropped:
            comments += ["Not carried over:", *(f"- {said}" for said in self.not_carried())]
        printable = ("".join(filter(str.isprintable, said)) for said in comments)
        lines = (f"# {line}\n" for said in printable for line in textwrap.wrap(said, 98))
        return "".join(lines) + body.getvalue()


def check_size(teams: int = 0, tiers: int = 0) -> None:
    """Before any work that is done for each."""
    for count, most, what in ((teams, MAX_TEAMS, "teams"), (tiers, MAX_TIERS, "tiers")):
        if count > most:
            raise UserError(
                f"that would make {count:,} {what}, and a policy may have {most:,}. Give a part."
            )


def by_model(amounts: Mapping[str, float]) -> float | dict[str, float]:
    """One number, unless every amount is of a named model."""
    return sum(amounts.values()) if "" in amounts or not amounts else dict(amounts)


def _tidy(value: Any) -> Any:
    """A copy, so that the YAML has no aliases."""
    if isinstance(value, dict):
        return {key: _tidy(each) for key, each in value.items() if each is not None}
    if isinstance(value, float):
        return int(value) if value.is_integer() else round(value, 3)
    return list(value) if isinstance(value, list) else value
