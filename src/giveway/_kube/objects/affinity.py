"""These structs are the rules by which a pod chooses nodes: affinity, spread and tolerations."""

from typing import Literal

from msgspec import field

from giveway._kube.objects.meta import ApiStruct, LabelSelector, SelectorRequirement

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class NodeSelectorTerm(ApiStruct):
    """A term selects the nodes that match all of its requirements."""

    match_expressions: tuple[SelectorRequirement, ...] = ()
    match_fields: tuple[SelectorRequirement, ...] = ()


class NodeSelector(ApiStruct):
    """A node selector selects the nodes that match any of its terms."""

    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class PreferredSchedulingTerm(ApiStruct):
    """This term adds its weight to the score of each node that matches it."""

    weight: int
    preference: NodeSelectorTerm


class NodeAffinity(ApiStruct):
    """Node affinity says on which nodes a pod must run, and on which it prefers to."""

    required: NodeSelector | None = field(default=None, name=_REQUIRED)
    preferred: tuple[PreferredSchedulingTerm, ...] = field(default=(), name=_PREFERRED)


class KubePodAffinityTerm(ApiStruct):
    """This term selects other pods, and names the node label that defines being beside them."""

    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: LabelSelector | None = None


class WeightedPodAffinityTerm(ApiStruct):
    """This is a pod affinity term that is only preferred, with its weight."""

    weight: int
    pod_affinity_term: KubePodAffinityTerm


class PodAffinity(ApiStruct):
    """This holds the terms of either a pod's affinity or its anti-affinity."""

    required: tuple[KubePodAffinityTerm, ...] = field(default=(), name=_REQUIRED)
    preferred: tuple[WeightedPodAffinityTerm, ...] = field(default=(), name=_PREFERRED)


class Affinity(ApiStruct):
    """This holds a pod's affinity to nodes, and to and against other pods."""

    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class TopologySpreadConstraint(ApiStruct):
    """This constraint spreads the pods that it selects evenly over the values of a node label."""

    max_skew: int
    topology_key: str
    when_unsatisfiable: str
    label_selector: LabelSelector | None = None
    min_domains: int = 1
    node_affinity_policy: str = "Honor"
    node_taints_policy: str = "Ignore"
    match_label_keys: tuple[str, ...] = ()


class KubeToleration(ApiStruct):
    """A toleration lets a pod run on nodes that have a matching taint."""

    key: str = ""
    operator: Literal["", "Equal", "Exists", "Lt", "Gt"] = ""
    value: str = ""
    effect: str = ""
