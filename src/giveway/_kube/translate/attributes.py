"""This module works out a pod's team, tier and other attributes.

All of them come from users' input, so each is checked against the policy.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from giveway._kube.objects.core import Pod
from giveway._kube.translate.gpu_request import models_of, topology_of
from giveway._kube.translate.keys import (
    MAX_VALUE_LENGTH,
    PREFIX,
    Keys,
    overridden_key_warnings,
    parse_bool,
    parse_date,
    read_key,
    unknown_key_warnings,
)
from giveway._kube.translate.not_schedulable import NotSchedulable, PendingReason
from giveway._kube.translate.steering import with_changes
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
from giveway._protocol.units import parse_duration, unit_remark

QUEUE_KEYS = (
    "kueue.x-k8s.io/queue-name",
    "scheduling.volcano.sh/queue-name",
    "volcano.sh/queue-name",
    "kai.scheduler/queue",
    "runai/queue",
)
"""The keys by which other schedulers' pods name a queue, which Giveway takes as a team."""

_DEFAULT_QUEUE = "default"
"""Kueue gives a workload that names no queue its namespace's LocalQueue of this name."""
_WORKLOAD_PRIORITY_CLASS = "kueue.x-k8s.io/priority-class"
_JUPYTERHUB_USER = "hub.jupyter.org/username"
_KUBEFLOW_NOTEBOOK = "notebook-name"
NOTEBOOK_LABELS = (_JUPYTERHUB_USER, _KUBEFLOW_NOTEBOOK)


class JobAttributes(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """These are what a pod and its owners say about its job, other than the resources it needs.

    They are stored in a bound pod's record. Most become the field of `Job` with the same name.
    """

    team: str
    tier: str
    user: str
    has_explicit_tier: bool = field(default=False, name="names_tier")
    """Whether the tier comes from a key or a priority class, and not from the policy's default."""
    checkpointing: Checkpointing = Checkpointing()
    grace: float | None = None
    time_limit: float | None = None
    interactive: bool = False
    serving: bool = False
    untiered_service: bool = field(default=False, name="sheltered")
    """Whether it is a service's pod that names no tier, so nobody has said it may be stopped."""
    requeue: bool = field(default=False, name="returns")
    """Whether it has an owner that replaces it after an eviction."""
    backs_off: bool = False
    """Whether that owner waits longer after each failed pod, as a Job does."""
    may_preempt: bool = field(default=True, name="displaces")
    movable: bool = True
    """False if an eviction may count against its owner's retries."""
    models: tuple[str, ...] = ()
    topology: Topology | None = None
    deadline: float | None = None
    escalate_to: str | None = None

    def promoted_to(self, tier: str) -> "JobAttributes":
        return replace(self, tier=tier, escalate_to=None)


def default_attributes(pod: Pod, policy: Policy) -> JobAttributes:
    """Return the attributes of a pod whose keys are not trusted: its team's, in the lowest tier."""
    namespace = pod.metadata.namespace
    granted = teams_of_namespace(policy, namespace)
    team = pod.metadata.labels.get(f"{PREFIX}team", "")
    return JobAttributes(
        team=team if team in granted else granted[0],
        tier=policy.tiers[-1].name,
        user=namespace,
        requeue=pod.metadata.controller is not None,
    )


def attributes_of(
    pod: Pod, workload: Workload, policy: Policy, warnings: list[str], changes: Keys
) -> JobAttributes:
    """Read a pod's attributes, and add to `warnings`. Raise NotSchedulable if one is refused."""
    keys = with_changes(workload.keys | pod.metadata.keys, changes)
    warnings.extend(unknown_key_warnings(keys))
    warnings.extend(overridden_key_warnings(workload.keys, pod.metadata.keys))
    _refuse_unsupported(pod)
    team = _team_of(pod, keys, workload, policy, warnings)
    tier, has_explicit_tier = _tier_of(pod, keys, team, policy, warnings)
    serving = read_key(keys, "serving", parse_bool, default=workload.serving)
    untiered_service = serving and workload.serving and not has_explicit_tier
    time_limit = read_key(keys, "time-limit", lambda text: _parse_time_limit(text, tier), None)
    for name in ("time-limit", "grace", "checkpoint"):
        if remark := read_key(keys, name, unit_remark, None):
            warnings.append(f"{PREFIX}{name}: {remark}")
    if workload.eviction_warning and not (workload.suspends or tier.protected):
        warnings.append(workload.eviction_warning)
    if not time_limit and not untiered_service:
        time_limit = time_limit_for(tier, None)
    deadline = read_key(keys, "deadline", lambda text: _parse_deadline(text, time_limit), None)

    def parse_escalate(name: str) -> str | None:
        if deadline is None:
            raise ValueError(f"it needs a deadline. Set {PREFIX}deadline.")
        higher = tier_for(policy, team, name)
        time_limit_for(higher, time_limit)
        if policy.tiers.index(higher) < policy.tiers.index(tier):
            return higher.name
        warnings.append(f"{PREFIX}escalate does nothing: '{name}' is not above '{tier.name}'.")
        return None

    return JobAttributes(
        team=team,
        tier=tier.name,
        user=read_key(keys, "user", str, _notebook_user(keys) or pod.metadata.namespace),
        has_explicit_tier=has_explicit_tier,
        checkpointing=read_key(keys, "checkpoint", Checkpointing.parse, Checkpointing()),
        grace=read_key(keys, "grace", parse_duration, None),
        time_limit=time_limit,
        interactive=read_key(keys, "interactive", parse_bool, default=is_notebook(keys)),
        serving=serving,
        untiered_service=untiered_service,
        requeue=workload.owner_key is not None,
        backs_off=workload.backs_off,
        may_preempt=pod.spec.preemption_policy != "Never",
        movable=workload.suspends or not workload.eviction_warning,
        models=models_of(keys),
        topology=topology_of(keys, policy),
        deadline=deadline,
        escalate_to=read_key(keys, "escalate", parse_escalate, None),
    )


def is_notebook(keys: Keys) -> bool:
    return any(label in keys for label in NOTEBOOK_LABELS)


def _notebook_user(keys: Keys) -> str:
    name = keys.get(_JUPYTERHUB_USER, "")[:MAX_VALUE_LENGTH]
    return "".join(filter(str.isprintable, name))


def _parse_time_limit(text: str, tier: Tier) -> float | None:
    seconds = parse_duration(text)
    if not seconds:
        raise ValueError("it must be longer than 0.")
    return time_limit_for(tier, seconds)


def _parse_deadline(text: str, time_limit: float | None) -> float:
    # One in the past is only a miss, since a replacement pod carries its predecessor's.
    deadline = parse_date(text)
    if time_limit is None:
        raise ValueError(f"it needs a time limit, to tell when to start. Set {PREFIX}time-limit.")
    return deadline


def _refuse_unsupported(pod: Pod) -> None:
    if pod.spec.workload_ref:
        why = f"Giveway does not support spec.workloadRef. Use {PREFIX}gang instead."
        raise NotSchedulable(PendingReason.UNSUPPORTED, why)


def _team_of(pod: Pod, keys: Keys, workload: Workload, policy: Policy, warnings: list[str]) -> str:
    """Return the team that the pod names; else its queue; else its namespace's first team."""
    namespace = pod.metadata.namespace
    granted = teams_of_namespace(policy, namespace)

    def refusal(name: str) -> str:
        return (
            f"namespace {namespace} is not granted team {quoted(name)}. Its teams: "
            f"{', '.join(granted)}. An administrator can add it to the team's namespaces."
        )

    def parse_team(name: str) -> str:
        if name not in granted:
            raise ValueError(refusal(name))
        return name

    # Queues that are no team at all, such as "default", are usual in manifests that move over.
    queue = next((keys[key] for key in QUEUE_KEYS if key in keys), workload.queue)
    local_queue = f"{namespace}/{queue or _DEFAULT_QUEUE}"
    queue = next((name for name in granted if local_queue in policy.team(name).queues), queue)
    if queue and queue not in granted:
        if queue in policy.teams:
            warnings.append(f"the pod's queue is ignored: {refusal(queue)}")
        elif any(policy.team(name).queues for name in granted):
            warnings.append(f"the pod's queue is ignored: no team lists {quoted(local_queue)}.")
    return read_key(keys, "team", parse_team, queue if queue in granted else granted[0])


def _tier_of(
    pod: Pod, keys: Keys, team: str, policy: Policy, warnings: list[str]
) -> tuple[Tier, bool]:
    """Return the pod's tier, and whether the pod chose it by a key or a priority class."""
    spec = pod.spec
    tier_of_class = None
    if spec.priority_class_name:
        tier_of_class = tier_of_priority(policy, spec.priority_class_name, spec.priority)
        if tier_of_class is None and spec.priority_class_name.startswith("giveway-"):
            warnings.append(f"the policy has no tier for the class {spec.priority_class_name}.")
    # As in Kueue, a workload's class comes before its pod's.
    if workload_class := keys.get(_WORKLOAD_PRIORITY_CLASS):
        selected = tier_of_priority(policy, workload_class, None)
        if selected is None:
            warnings.append(
                f"{_WORKLOAD_PRIORITY_CLASS} is ignored: no tier has {quoted(workload_class)} "
                "among its priority_classes."
            )
        tier_of_class = selected or tier_of_class
    tier = read_key(keys, "tier", lambda name: tier_for(policy, team, name), None)
    is_explicit = tier is not None or tier_of_class is not None
    if tier is None:
        wanted = tier_of_class or policy.default_tier
        tier = tier_at_or_below(policy, team, wanted)
        if tier is None:
            raise NotSchedulable(
                PendingReason.INVALID, f"team {team} may not use tier '{wanted}' or any lower tier."
            )
        if tier.name != wanted:
            warnings.append(
                f"team {team} may not use tier '{wanted}', so the pod is in '{tier.name}'."
            )
    if tier.protected and spec.priority <= 0:
        warnings.append(
            "kube-scheduler may preempt this pod, whatever its tier. "
            f"Set priorityClassName: giveway-{tier.name}."
        )
    return tier, is_explicit
