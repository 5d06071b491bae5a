"""Ever smaller fleets for the same jobs."""

from collections import Counter

from msgspec.structs import replace

from giveway._drivers.replay.scenario import Scenario, capacity_of
from giveway._engine import nodes_to_hold
from giveway._model.resources import WHOLE, Amounts, Node
from giveway._policy.advice import total_guarantee
from giveway._policy.schema import Policy


def order_of_removal(scenario: Scenario) -> list[Node]:
    """From the model with least work for each GPU, and evenly over sizes and owners.

    The nodes that the largest jobs need are never removed.
    """
    fleet, work = scenario.fleet, Counter[str]()
    left = Counter(card.model for node in fleet.nodes for card in node.devices)
    for job, record, _ in scenario.jobs:
        for model in (models := job.request.models):
            part = left[model] / sum(left[each] for each in models)
            work.update({model: job.request.gpus * record.duration * part})
    needed = nodes_to_hold(fleet.nodes, {traced.job.request for traced in scenario.jobs})
    kinds: dict[tuple[str, int, str], list[Node]] = {}
    for node in (node for node in fleet.nodes if node.devices):
        kind = (node.devices[0].model, len(node.devices), fleet.owners.get(node.name, ""))
        kinds.setdefault(kind, []).append(node)
    spare = {kind: [n for n in nodes if n.name not in needed] for kind, nodes in kinds.items()}
    gone, order = Counter[tuple[str, int, str]](), []

    def pinch(kind: tuple[str, int, str]) -> tuple[float, float]:
        model, cards, _ = kind
        return work[model] / max(0.5, left[model] - cards), (gone[kind] + 0.5) / len(kinds[kind])

    while choices := [kind for kind, nodes in spare.items() if nodes]:
        kind = min(choices, key=pinch)
        order.append(spare[kind].pop())
        gone[kind] += 1
        left.subtract(card.model for card in order[-1].devices)
    return order


def without(scenario: Scenario, nodes: list[Node]) -> Scenario:
    gone = {node.name for node in nodes}
    fleet = scenario.fleet._replace(nodes=[n for n in scenario.fleet.nodes if n.name not in gone])
    before, after = capacity_of(scenario.fleet), capacity_of(fleet)
    policy = _scaled(scenario.stated_policy, before, after)
    return scenario._replace(fleet=fleet, stated_policy=policy)


def _scaled(policy: Policy, before: Amounts, after: Amounts) -> Policy:
    """Guarantees that no longer fit shrink together, to whole GPUs."""
    factors = {}
    for model, had in before.items():
        promised = total_guarantee(policy, model)
        factors[model] = min(1, after.get(model, 0) / (min(promised, had) or 1))

    def scaled(guarantee: Amounts) -> Amounts:
        return {
            model: gpus
            if (factor := factors.get(model, 1)) == 1
            else int(gpus * factor / WHOLE) * WHOLE
            for model, gpus in guarantee.items()
        }

    teams = {
        name: replace(team, guarantee=team.guarantee and scaled(team.guarantee))
        for name, team in policy.teams.items()
    }
    return replace(policy, teams=teams)
