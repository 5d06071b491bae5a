"""A pod's team, tier and habits. All of it is users' input, held to the policy."""

from collections.abc import Mapping

from msgspec import Struct, field

from giveway._kube.objects.core import Pod
from giveway._kube.translate.gpu_request import models_of, topology_of
from giveway._kube.translate.keys import LONGEST_VALUE, PREFIX, misspelt, parse_bool, read_key
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.workloads.workload import Workload
from giveway._model.job import Checkpointing
from giveway._model.resources import Topology
from giveway._policy.admission import (
    teams_of_namespace,
    tier_at_or_below,
    tier_for,
    tier_of_priority,
    time_limit_for,
)
from giveway._policy.schema import Policy, Tier
from giveway._protocol.quoting import quoted
from giveway._protocol.units import parse_duration

QUEUE_KEYS = (
    "kueue.x-k8s.io/queue-name",
    "scheduling.volcano.sh/queue-name",
    "kai.scheduler/queue",
    "runai/queue",
)
_FRACTION_KEYS = ("gpu-fraction", "gpu-memory")
_HUB_USER, _KUBEFLOW_NOTEBOOK = "hub.jupyter.org/username", "notebook-name"


class JobAttributes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    team: str
    tier: str
    user: str
    has_explicit_tier: bool = field(default=False, name="names_tier")
    checkpointing: Checkpointing = Checkpointing()
    grace: float | None = None
    time_limit: float | None = None
    interactive: bool = False
    serving: bool = False
    untiered_service: bool = field(default=False, name="sheltered")
    """It is a server's pod that names no tier, so nobody has said that it may be stopped."""
    requeue: bool = field(default=False, name="returns")
    backs_off: bool = False
    may_preempt: bool = field(default=True, name="displaces")
    movable: bool = True
    """False if an eviction may count against its owner's retries."""
    models: tuple[str, ...] = ()
    topology: Topology | None = None


def default_attributes(pod: Pod, policy: Policy) -> JobAttributes:
    """For a pod whose own words are not taken: the lowest tier of its namespace's team."""
    namespace = pod.metadata.namespace
    teams = teams_of_namespace(policy, namespace)
    asked = pod.metadata.labels.get(f"{PREFIX}team", "")
    team = asked if asked in teams else teams[0]
    returns = pod.metadata.controller is not None
    return JobAttributes(team=team, tier=policy.tiers[-1].name, user=namespace, requeue=returns)


def attributes_of(
    pod: Pod, workload: Workload, policy: Policy, warnings: list[str]
) -> JobAttributes:
    keys = workload.keys | pod.metadata.keys
    warnings += misspelt(keys)
    _refuse_unsupported(pod, keys)
    team = _team(pod, keys, workload, policy, warnings)
    tier, names_tier = _tier(pod, keys, team, policy, warnings)
    serving = read_key(keys, "serving", parse_bool, workload.serving)
    sheltered = serving and workload.serving and not names_tier
    asked = read_key(keys, "time-limit", lambda text: time_limit_for(tier, _span(text)), None)
    notebook_user = "".join(filter(str.isprintable, keys.get(_HUB_USER, "")[:LONGEST_VALUE]))
    if workload.warning and not tier.protected:
        warnings.append(workload.warning)
    return JobAttributes(
        team=team,
        tier=tier.name,
        user=read_key(keys, "user", str, notebook_user or pod.metadata.namespace),
        has_explicit_tier=names_tier,
        checkpointing=read_key(keys, "checkpoint", Checkpointing.parse, Checkpointing()),
        grace=read_key(keys, "grace", parse_duration, None),
        time_limit=asked or (None if sheltered else time_limit_for(tier, None)),
        interactive=read_key(keys, "interactive", parse_bool, is_notebook(keys)),
        serving=serving,
        untiered_service=sheltered,
        requeue=workload.owner_key is not None,
        backs_off=workload.backs_off,
        may_preempt=pod.spec.preemption_policy != "Never",
        movable=not workload.warning,
        models=models_of(keys),
        topology=topology_of(keys, policy),
    )


def is_notebook(keys: Mapping[str, str]) -> bool:
    return _HUB_USER in keys or _KUBEFLOW_NOTEBOOK in keys


def _span(text: str) -> float:
    if not parse_duration(text):
        raise ValueError("it must be longer than 0.")
    return parse_duration(text)


def _refuse_unsupported(pod: Pod, keys: Mapping[str, str]) -> None:
    if pod.spec.resource_claims:
        problem = "resourceClaims (DRA). Ask for nvidia.com/gpu instead"
    elif pod.spec.workload_ref:
        problem = f"spec.workloadRef. Use {PREFIX}gang instead"
    elif key := next((key for key in _FRACTION_KEYS if key in keys), None):
        problem = f"the annotation {key}. Ask for nvidia.com/gpu instead"
    else:
        return
    raise NotSchedulable(PendingReason.UNSUPPORTED, f"Giveway does not support {problem}.")


def _team(
    pod: Pod, keys: Mapping[str, str], workload: Workload, policy: Policy, warnings: list[str]
) -> str:
    namespace = pod.metadata.namespace
    granted = teams_of_namespace(policy, namespace)

    def refusal(name: str) -> str:
        return (
            f"namespace {namespace} is not granted team {quoted(name)}. Its teams: "
            f"{', '.join(granted)}. An administrator can add it to the team's namespaces."
        )

    def if_granted(name: str) -> str:
        if name not in granted:
            raise ValueError(refusal(name))
        return name

    # Queues that are no team at all, such as "default", are usual in manifests that move over.
    queue = next((keys[key] for key in QUEUE_KEYS if key in keys), workload.queue)
    if queue in policy.teams and queue not in granted:
        warnings.append(f"the pod's queue is ignored: {refusal(queue)}")
    return read_key(keys, "team", if_granted, queue if queue in granted else granted[0])


def _tier(
    pod: Pod, keys: Mapping[str, str], team: str, policy: Policy, warnings: list[str]
) -> tuple[Tier, bool]:
    spec = pod.spec
    by_class = None
    if spec.priority_class_name:
        by_class = tier_of_priority(policy, spec.priority_class_name, spec.priority)
    tier = read_key(keys, "tier", lambda name: tier_for(policy, team, name), None)
    named = tier is not None or by_class is not None
    if tier is None:
        wanted = by_class or policy.default_tier
        tier = tier_at_or_below(policy, team, wanted)
        if tier is None:
            raise NotSchedulable(
                PendingReason.INVALID, f"team {team} may use neither tier '{wanted}' nor a lower."
            )
        if tier.name != wanted:
            warnings.append(f"team {team} may not use tier '{wanted}', so it is in '{tier.name}'.")
    if tier.protected and spec.priority <= 0:
        warnings.append(
            "kube-scheduler may preempt this pod, whatever its tier. "
            f"Set priorityClassName: giveway-{tier.name}."
        )
    return tier, named
