"""This module checks a policy's teams together: their tree, their quotas and their queues."""

from collections.abc import Iterator
from typing import NamedTuple

from giveway._model.resources import ALL_MODELS, WHOLE
from giveway._policy.schema import Policy
from giveway._protocol.errors import suggest

_MAX_TEAM_DEPTH = 32
_MAX_SUGGESTIONS = 5
"""Each takes a search through all the names, and thousands of objects may be wrong at once."""


class TeamFault(NamedTuple):
    """A fault is a key of a team that cannot stand as it is."""

    team: str
    key: str
    problem: str
    others: tuple[str, ...] = ()
    """The teams that have a part in it."""


def team_faults(policy: Policy) -> Iterator[TeamFault]:
    """Yield the faults of the first check that finds any, since each relies on those before."""
    for check in (_missing_parents, _not_a_tree, _wrong_quotas, _wrong_queues):
        faults = check(policy)
        if first := next(faults, None):
            yield first
            yield from faults
            return


def _missing_parents(policy: Policy) -> Iterator[TeamFault]:
    problems: dict[str, str] = {}
    for name, team in policy.teams.items():
        if team.parent is not None and team.parent not in policy.teams:
            if team.parent not in problems:
                problems[team.parent] = f"there is no team '{team.parent}'."
                if len(problems) <= _MAX_SUGGESTIONS:
                    others = [each for each in policy.teams if each != name]
                    problems[team.parent] += f" {suggest(team.parent, others)}"
            yield TeamFault(name, "parent", problems[team.parent])


def _not_a_tree(policy: Policy) -> Iterator[TeamFault]:
    for name, team in policy.teams.items():
        chain = [name]
        parent = team.parent
        while parent is not None:
            if parent in chain:
                cycle = chain[chain.index(parent) :]
                problem = f"{' -> '.join([*cycle, parent])} is a cycle. Remove one parent."
                yield TeamFault(parent, "parent", problem, tuple(cycle))
                break
            chain.append(parent)
            if len(chain) > _MAX_TEAM_DEPTH:
                problem = f"teams nest more than {_MAX_TEAM_DEPTH} deep. Flatten them."
                yield TeamFault(name, "parent", problem, tuple(chain))
                break
            parent = policy.teams[parent].parent


def _wrong_quotas(policy: Policy) -> Iterator[TeamFault]:
    for name, team in policy.teams.items():
        guarantee = team.guarantee or {}
        for model, limit in team.limit.items():
            guaranteed = sum(guarantee.values()) if model == ALL_MODELS else guarantee.get(model, 0)
            if guaranteed > limit:
                problem = (
                    f"the limit of {limit / WHOLE:g} is below the guarantee of "
                    f"{guaranteed / WHOLE:g}. Raise the team's limit or lower its guarantee."
                )
                yield TeamFault(name, "limit", problem)
        models_lent = team.lending_limit.keys() - {ALL_MODELS}
        if models_lent and models_lent - policy.guarantee(name).keys():
            problem = (
                "this names a model that the guarantee does not. State both for the same models."
            )
            # A guarantee that is not stated is the sum of those below it.
            summed = policy.teams if team.guarantee is None else ()
            below = tuple(each for each in summed if name in policy.ancestors(each)[1:])
            yield TeamFault(name, "lending_limit", problem, below)


def _wrong_queues(policy: Policy) -> Iterator[TeamFault]:
    owners: dict[str, str] = {}
    for name, team in policy.teams.items():
        namespaces = set(team.namespaces or [name])
        for queue in team.queues:
            namespace, _, queue_name = queue.partition("/")
            if not queue_name or namespace not in namespaces:
                problem = f"write '{queue}' as NAMESPACE/NAME, with one of the team's namespaces."
                yield TeamFault(name, "queues", problem)
            elif owners.setdefault(queue, name) != name:
                problem = f"'{queue}' is a queue of team {owners[queue]} too. Remove one."
                yield TeamFault(name, "queues", problem, (owners[queue],))
