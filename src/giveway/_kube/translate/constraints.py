"""This module translates a pod's selectors, tolerations, affinity, spread and host ports.

The model knows nothing of namespaces, owners, host ports or volume claims. Each becomes a made-up
label that starts with a colon, which no real label can.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.affinity import (
    Affinity,
    KubePodAffinityTerm,
    KubeToleration,
    NodeSelectorTerm,
    TopologySpreadConstraint,
)
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import NAMESPACES
from giveway._kube.objects.meta import LabelSelector, SelectorRequirement
from giveway._model.constraints import (
    NODE_NAME,
    WHOLE_CLUSTER,
    Constraints,
    NodeRequirements,
    Op,
    PodAffinityTerm,
    Requirement,
    Selector,
    Toleration,
    TopologySpread,
    selects,
)

_NAMESPACE = ":namespace"
_OWNER = ":owner"
_REPLICATED_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet")
_MATCHES_NOTHING = (Requirement(_NAMESPACE, Op.IN),)
_TOLERATES_ALL = (Toleration(Requirement("", Op.EXISTS)),)
_NO_AFFINITY = Affinity()


def constraints_of(
    pod: Pod,
    lister: Lister,
    volume_selectors: Iterable[tuple[str, Selector]],
    exclusive_claims: Iterable[str],
) -> Constraints:
    """Return a pod's constraints, with only made-up labels. The caller adds the real ones."""
    affinity = pod.spec.affinity or _NO_AFFINITY
    nodes = _node_requirements(pod, affinity)
    exclusions = [*_port_exclusions(pod), *_claim_exclusions(pod, exclusive_claims)]

    labels = [(_NAMESPACE, pod.metadata.namespace)]
    anti_affinity = [
        _pod_affinity_term(term, pod, lister, "pod anti-affinity")
        for term in affinity.pod_anti_affinity.required
    ]
    for exclusion in exclusions:
        labels.append((exclusion.label, ""))
        if exclusion.term:
            anti_affinity.append(exclusion.term)

    return Constraints(
        labels=tuple(labels),
        nodes=replace(nodes, selectors=(*nodes.selectors, *volume_selectors)),
        affinity=_required_affinity(pod, affinity, lister),
        anti_affinity=tuple(anti_affinity),
        spread=tuple(_spread(rule, pod, nodes) for rule in pod.spec.topology_spread_constraints),
        preferred_nodes=tuple(
            (term.weight, selector_of([term.preference]))
            for term in affinity.node_affinity.preferred
        ),
        preferred_pods=_preferred_pods(pod, affinity, lister),
    )


def spread_from_its_replicas(pod: Pod, constraints: Constraints) -> Constraints:
    """Have a replica prefer the node with the fewest others, unless it has such rules of its own.

    The weight is the least there is, so that the pod's preferences for nodes come first.
    """
    owner = pod.metadata.controller
    if owner is None or owner.kind not in _REPLICATED_KINDS:
        return constraints
    if constraints.spread or constraints.affinity or constraints.preferred_pods:
        return constraints
    replicas = PodAffinityTerm((Requirement(_OWNER, Op.IN, (owner.uid,)),), NODE_NAME, "")
    labels = (*constraints.labels, (_OWNER, owner.uid))
    return replace(constraints, labels=labels, preferred_pods=((-1, replicas),))


def requirements_of(selector: LabelSelector | None) -> tuple[Requirement, ...]:
    """Translate a label selector. An absent one selects nothing, and an empty one everything."""
    if selector is None:
        return _MATCHES_NOTHING
    return (*_equal_to(selector.match_labels), *_requirements(selector.match_expressions))


def selector_of(terms: Iterable[NodeSelectorTerm]) -> Selector:
    """Translate the terms of a node selector. An empty term selects no node."""
    alternatives = []
    for term in terms:
        requirements = list(_requirements(term.match_expressions))
        # The only field that a node can be selected by is its name.
        for field in term.match_fields:
            requirements.append(Requirement(NODE_NAME, field.operator, field.values))
        if requirements:
            alternatives.append(tuple(requirements))
    return tuple(alternatives)


def _requirements(expressions: Iterable[SelectorRequirement]) -> Iterator[Requirement]:
    for expression in expressions:
        yield Requirement(expression.key, expression.operator, expression.values)


def _equal_to(labels: Mapping[str, str]) -> Iterator[Requirement]:
    for key, value in sorted(labels.items()):
        yield Requirement(key, Op.IN, (value,))


def _node_requirements(pod: Pod, affinity: Affinity) -> NodeRequirements:
    selectors: list[tuple[str, Selector]] = []
    if pod.spec.node_selector:
        selectors.append(("nodeSelector", (tuple(_equal_to(pod.spec.node_selector)),)))
    if required := affinity.node_affinity.required:
        selectors.append(("node affinity", selector_of(required.node_selector_terms)))
    return NodeRequirements(tuple(selectors), tuple(map(_toleration, pod.spec.tolerations)))


def _toleration(toleration: KubeToleration) -> Toleration:
    op = Op.IN if toleration.operator in ("", "Equal") else Op(toleration.operator)
    return Toleration(Requirement(toleration.key, op, (toleration.value,)), toleration.effect)


def _required_affinity(pod: Pod, affinity: Affinity, lister: Lister) -> tuple[PodAffinityTerm, ...]:
    terms = [
        _pod_affinity_term(term, pod, lister, "pod affinity")
        for term in affinity.pod_affinity.required
    ]
    # As in kube-scheduler, another pod satisfies a term only if it matches all of the terms.
    of_all_terms = tuple(requirement for term in terms for requirement in term.requirements)
    return tuple(replace(term, requirements=of_all_terms) for term in terms)


def _preferred_pods(
    pod: Pod, affinity: Affinity, lister: Lister
) -> tuple[tuple[int, PodAffinityTerm], ...]:
    return tuple(
        (sign * weighted.weight, _pod_affinity_term(weighted.pod_affinity_term, pod, lister, ""))
        for sign, rules in ((+1, affinity.pod_affinity), (-1, affinity.pod_anti_affinity))
        for weighted in rules.preferred
    )


def _pod_affinity_term(
    term: KubePodAffinityTerm, pod: Pod, lister: Lister, description: str
) -> PodAffinityTerm:
    requirements = requirements_of(term.label_selector)
    namespaces = _namespaces_of(term, pod, lister)
    if namespaces is not None:
        requirements = (Requirement(_NAMESPACE, Op.IN, tuple(sorted(namespaces))), *requirements)
    return PodAffinityTerm(requirements, term.topology_key, description)


def _namespaces_of(term: KubePodAffinityTerm, pod: Pod, lister: Lister) -> set[str] | None:
    """Return the namespaces in which a term selects pods, or None for all of them."""
    names = set(term.namespaces)
    if term.namespace_selector is None:
        return names or {pod.metadata.namespace}
    requirements = requirements_of(term.namespace_selector)
    if not requirements:
        return None
    for name, namespace in lister.by_name(NAMESPACES).items():
        if selects((requirements,), namespace.metadata.labels):
            names.add(name)
    return names


def _spread(rule: TopologySpreadConstraint, pod: Pod, nodes: NodeRequirements) -> TopologySpread:
    labels = pod.metadata.labels
    own_values = {key: labels[key] for key in rule.match_label_keys if key in labels}
    # Here alone, an empty selector counts no pod.
    requirements = (*requirements_of(rule.label_selector), *_equal_to(own_values))
    requirements = requirements or _MATCHES_NOTHING
    in_own_namespace = Requirement(_NAMESPACE, Op.IN, (pod.metadata.namespace,))
    term = PodAffinityTerm(
        (in_own_namespace, *requirements), rule.topology_key, f"spread by {rule.topology_key}"
    )
    return TopologySpread(
        term,
        rule.max_skew,
        _nodes_counted(rule, pod, nodes),
        rule.min_domains,
        required=rule.when_unsatisfiable == "DoNotSchedule",
    )


def _nodes_counted(
    rule: TopologySpreadConstraint, pod: Pod, nodes: NodeRequirements
) -> NodeRequirements:
    """Return what a node must meet for its pods to count towards a spread constraint."""
    has_every_key = tuple(
        Requirement(other.topology_key, Op.EXISTS)
        for other in pod.spec.topology_spread_constraints
        if other.when_unsatisfiable == rule.when_unsatisfiable
    )
    selectors: list[tuple[str, Selector]] = [("", (has_every_key,))]
    if rule.node_affinity_policy == "Honor":
        selectors.extend(nodes.selectors)
    tolerations = nodes.tolerations if rule.node_taints_policy == "Honor" else _TOLERATES_ALL
    return NodeRequirements(tuple(selectors), tolerations)


class _Exclusion(NamedTuple):
    """This stands for a thing that only one pod may have: a label, and anti-affinity to it."""

    label: str
    term: PodAffinityTerm | None


def _exclusion(label: str, topology_key: str, description: str) -> _Exclusion:
    term = PodAffinityTerm((Requirement(label, Op.EXISTS),), topology_key, description)
    return _Exclusion(label, term)


def _port_exclusions(pod: Pod) -> Iterator[_Exclusion]:
    sidecars = (init for init in pod.spec.init_containers if init.restart_policy == "Always")
    for container in (*pod.spec.containers, *sidecars):
        for port in container.ports:
            if port.host_port <= 0:
                continue
            label = f":port/{port.protocol}/{port.host_port}"
            if port.host_ip not in ("", "0.0.0.0"):
                # It conflicts with a pod that takes the port on all addresses, but not on another.
                yield _Exclusion(label, term=None)
                label += f"/{port.host_ip}"
            yield _exclusion(label, NODE_NAME, f"host port {port.host_port} in use")


def _claim_exclusions(pod: Pod, claims: Iterable[str]) -> Iterator[_Exclusion]:
    for claim in claims:
        label = f":claim/{pod.metadata.namespace}/{claim}"
        yield _exclusion(label, WHOLE_CLUSTER, f"volume claim {claim} in use by another pod")
