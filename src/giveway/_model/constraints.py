"""Constraints say on which nodes a task may run, and beside which other tasks.

They follow Kubernetes' node selectors, taints, pod affinity and topology spread, without its types.
"""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, field

Labels = tuple[tuple[str, str], ...]

# Labels that every node has. No user's label can start with a colon.
NODE_NAME = ":node"
WHOLE_CLUSTER = ":cluster"


class Op(StrEnum):
    """An operator compares a label with a requirement's values, as in Kubernetes."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    ABSENT = "DoesNotExist"
    ABOVE = "Gt"
    BELOW = "Lt"


def _integer(text: str) -> int | None:
    digits = text[1:] if text[:1] in "+-" else text
    return int(text) if digits.isascii() and digits.isdecimal() and len(digits) < 20 else None


class Requirement(Struct, frozen=True):
    """A requirement tests one label, as in `zone In (a, b)`."""

    key: str
    op: Op
    values: tuple[str, ...] = ()

    def matches(self, value: str | None) -> bool:
        """Test the label's value, which is None if the label is absent."""
        if self.op is Op.IN:
            return value in self.values
        if self.op is Op.NOT_IN:
            return value not in self.values
        if self.op is Op.EXISTS:
            return value is not None
        if self.op is Op.ABSENT:
            return value is None
        number = _integer(value or "")
        bound = _integer(self.values[0]) if self.values else None
        if number is None or bound is None:
            return False
        return number > bound if self.op is Op.ABOVE else number < bound


Selector = tuple[tuple[Requirement, ...], ...]
"""A list of alternatives, in one of which every requirement must match. Empty, it selects none."""


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return any(
        all(requirement.matches(labels.get(requirement.key)) for requirement in alternative)
        for alternative in selector
    )


class Taint(Struct, frozen=True):
    """A taint keeps tasks off a node unless they tolerate it."""

    key: str
    value: str = ""
    effect: str = "NoSchedule"

    @property
    def only_discourages(self) -> bool:
        return self.effect == "PreferNoSchedule"

    @property
    def is_an_outage(self) -> bool:
        """Whether Kubernetes itself has set it, as on a node that is cordoned or not ready."""
        return self.key.startswith("node.kubernetes.io/") and not self.only_discourages


class Toleration(Struct, frozen=True):
    """A toleration lets a task ignore some taints. An empty key or effect stands for any."""

    requirement: Requirement = field(name="check")
    effect: str = ""

    def covers(self, taint: Taint) -> bool:
        return (
            self.requirement.key in ("", taint.key)
            and self.effect in ("", taint.effect)
            and self.requirement.matches(taint.value)
        )


class NodeRequirements(Struct, frozen=True, cache_hash=True):
    """A node suits a task if it passes every selector and has only taints that are tolerated."""

    selectors: tuple[tuple[str, Selector], ...] = ()
    """Each comes with the words that explain why a node failed it."""
    tolerations: tuple[Toleration, ...] = ()

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.covers(taint) for toleration in self.tolerations)


class PodAffinityTerm(Struct, frozen=True, cache_hash=True):
    """A term selects other tasks by their labels, and says what counts as being beside them."""

    requirements: tuple[Requirement, ...] = field(name="checks")
    topology_key: str = field(name="domain")
    """Tasks are beside each other if their nodes have the same value of this label."""
    description: str = field(name="what")
    """The words that explain why a node failed the term."""


class TopologySpread(Struct, frozen=True, cache_hash=True):
    """This rule keeps the tasks that `term` selects evenly spread over the term's domains."""

    term: PodAffinityTerm = field(name="peers")
    max_skew: int
    nodes: NodeRequirements = field(name="among")
    """Only the nodes that meet these are counted."""
    min_domains: int = 1
    required: bool = True


class Constraints(Struct, frozen=True, cache_hash=True):
    """These are all the rules on where one task runs, with the labels that others' rules see."""

    labels: Labels = ()
    nodes: NodeRequirements = NodeRequirements()
    affinity: tuple[PodAffinityTerm, ...] = field(default=(), name="near")
    anti_affinity: tuple[PodAffinityTerm, ...] = field(default=(), name="apart")
    """It binds both ways: later tasks that match a term must also keep away from this one."""
    spread: tuple[TopologySpread, ...] = ()
    preferred_nodes: tuple[tuple[int, Selector], ...] = field(default=(), name="liked_nodes")
    """Each selector comes with its weight."""
    preferred_pods: tuple[tuple[int, PodAffinityTerm], ...] = field(default=(), name="liked_peers")
    """Each term comes with its weight, which is negative for anti-affinity."""
