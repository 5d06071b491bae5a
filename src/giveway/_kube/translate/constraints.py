"""A pod's selectors, tolerations, affinities, spread and host ports, as the engine's terms."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from giveway._kube.client.informer import Lister
from giveway._kube.objects.core import (
    Affinity,
    NodeTerm,
    Pod,
    PodTerm,
    PodToleration,
    SpreadConstraint,
)
from giveway._kube.objects.kinds import NAMESPACES
from giveway._kube.objects.meta import Expression, LabelSelector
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
_NOBODY = (Requirement(_NAMESPACE, Op.IN),)
_ANY_TAINT = (Toleration(Requirement("", Op.EXISTS)),)
_NO_AFFINITY = Affinity()


def _checks(expressions: Iterable[Expression]) -> Iterator[Requirement]:
    return (Requirement(each.key, each.operator, each.values) for each in expressions)


def _equal_to(labels: Mapping[str, str]) -> Iterator[Requirement]:
    return (Requirement(key, Op.IN, (value,)) for key, value in sorted(labels.items()))


def requirements_of(selector: LabelSelector | None) -> tuple[Requirement, ...]:
    """An absent selector selects nothing, and an empty one everything."""
    if selector is None:
        return _NOBODY
    return (*_equal_to(selector.match_labels), *_checks(selector.match_expressions))


def selector_of(terms: Iterable[NodeTerm]) -> Selector:
    """An empty term selects no node."""
    alternatives = (
        (
            *_checks(term.match_expressions),
            *(Requirement(NODE_NAME, field.operator, field.values) for field in term.match_fields),
        )
        for term in terms
    )
    return tuple(filter(None, alternatives))


def _toleration(given: PodToleration) -> Toleration:
    op = Op.IN if given.operator in ("", "Equal") else Op(given.operator)
    return Toleration(Requirement(given.key, op, (given.value,)), given.effect)


def _node_rule(pod: Pod, affinity: Affinity) -> NodeRequirements:
    selectors: list[tuple[str, Selector]] = []
    if pod.spec.node_selector:
        selectors.append(("nodeSelector", (tuple(_equal_to(pod.spec.node_selector)),)))
    if required := affinity.node_affinity.required:
        selectors.append(("node affinity", selector_of(required.node_selector_terms)))
    return NodeRequirements(tuple(selectors), tuple(map(_toleration, pod.spec.tolerations)))


def _peers(term: PodTerm, pod: Pod, lookup: Lister, what: str) -> PodAffinityTerm:
    checks, names = requirements_of(term.label_selector), set(term.namespaces)
    if term.namespace_selector is None:
        names = names or {pod.metadata.namespace}
    elif wanted := requirements_of(term.namespace_selector):
        spaces = lookup.by_name(NAMESPACES).items()
        names.update(name for name, space in spaces if selects((wanted,), space.metadata.labels))
    else:
        return PodAffinityTerm(checks, term.topology_key, what)
    return PodAffinityTerm(
        (Requirement(_NAMESPACE, Op.IN, tuple(sorted(names))), *checks), term.topology_key, what
    )


def _spread(given: SpreadConstraint, pod: Pod, nodes: NodeRequirements) -> TopologySpread:
    labels = pod.metadata.labels
    alike = {key: labels[key] for key in given.match_label_keys if key in labels}
    # Here alone, an empty selector counts no pod.
    checks = (*requirements_of(given.label_selector), *_equal_to(alike)) or _NOBODY
    keys = tuple(
        Requirement(other.topology_key, Op.EXISTS)
        for other in pod.spec.topology_spread_constraints
        if other.when_unsatisfiable == given.when_unsatisfiable
    )
    among = NodeRequirements(
        (("", (keys,)), *(nodes.selectors if given.node_affinity_policy == "Honor" else ())),
        nodes.tolerations if given.node_taints_policy == "Honor" else _ANY_TAINT,
    )
    own_namespace = Requirement(_NAMESPACE, Op.IN, (pod.metadata.namespace,))
    return TopologySpread(
        PodAffinityTerm(
            (own_namespace, *checks), given.topology_key, f"spread by {given.topology_key}"
        ),
        given.max_skew,
        among,
        given.min_domains,
        required=given.when_unsatisfiable == "DoNotSchedule",
    )


def _exclusions(
    pod: Pod, sole_claims: Iterable[str]
) -> Iterator[tuple[str, PodAffinityTerm | None]]:
    """Host ports and single-pod volumes are labels that their holders keep others away from."""
    sidecars = (each for each in pod.spec.init_containers if each.restart_policy == "Always")
    for container in (*pod.spec.containers, *sidecars):
        for port in container.ports:
            if port.host_port > 0:
                label = f":port/{port.protocol}/{port.host_port}"
                if port.host_ip not in ("", "0.0.0.0"):
                    yield label, None
                    label += f"/{port.host_ip}"
                what = f"host port {port.host_port} in use"
                yield label, PodAffinityTerm((Requirement(label, Op.EXISTS),), NODE_NAME, what)
    for claim in sole_claims:
        label = f":claim/{pod.metadata.namespace}/{claim}"
        what = f"volume claim {claim} in use by another pod"
        yield label, PodAffinityTerm((Requirement(label, Op.EXISTS),), WHOLE_CLUSTER, what)


def constraints_of(
    pod: Pod,
    lookup: Lister,
    volume_selectors: Iterable[tuple[str, Selector]],
    sole_claims: Iterable[str],
) -> Constraints:
    """The labels are only those made up here. The caller adds those of the pod's that matter."""
    affinity = pod.spec.affinity or _NO_AFFINITY
    nodes = _node_rule(pod, affinity)
    exclusions = list(_exclusions(pod, sole_claims))
    pull, push = affinity.pod_affinity, affinity.pod_anti_affinity
    near = [_peers(term, pod, lookup, "pod affinity") for term in pull.required]
    # Only a pod that matches every one of the terms counts as company.
    of_all = tuple(check for peers in near for check in peers.requirements)
    return Constraints(
        labels=((_NAMESPACE, pod.metadata.namespace), *((label, "") for label, _ in exclusions)),
        nodes=replace(nodes, selectors=(*nodes.selectors, *volume_selectors)),
        affinity=tuple(replace(peers, requirements=of_all) for peers in near),
        anti_affinity=(
            *(_peers(term, pod, lookup, "pod anti-affinity") for term in push.required),
            *(peers for _, peers in exclusions if peers),
        ),
        spread=tuple(_spread(each, pod, nodes) for each in pod.spec.topology_spread_constraints),
        preferred_nodes=tuple(
            (each.weight, selector_of([each.preference]))
            for each in affinity.node_affinity.preferred
        ),
        preferred_pods=tuple(
            (sign * each.weight, _peers(each.pod_affinity_term, pod, lookup, ""))
            for sign, side in ((+1, pull), (-1, push))
            for each in side.preferred
        ),
    )
