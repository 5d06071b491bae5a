"""This module turns Slurm's nodes and running jobs into the model's."""

from collections.abc import Mapping, Sequence

from giveway._model.events import Adopted
from giveway._model.job import Job
from giveway._model.resources import Binding, Device, DeviceState, Node, Request, Task
from giveway._policy.schema import Policy
from giveway._policy.slurm import team_of_job, tier_of_qos
from giveway._service.job_sync import DesiredJob
from giveway._slurm import jobs, marks, nodes, runs


class RunningJob(DesiredJob, frozen=True, kw_only=True):
    """This is a running job as the engine should know it, with Slurm's own record."""

    record: jobs.Job


def key_of(record: jobs.Job | runs.Run) -> str:
    """Name one run of a job. Slurm gives a job a new time of submission when it requeues it."""
    return f"{record.raw_id}@{record.submit or 0:.0f}"


def ledger_key(source: str, record: jobs.Job | runs.Run) -> str:
    """Several clusters may share a ledger."""
    return f"{source} {key_of(record)}"


def tier_of(policy: Policy, qos: str, partition: str) -> str:
    return tier_of_qos(policy, qos, partition) or policy.default_tier


def node_of(node: nodes.Node) -> Node:
    state = DeviceState.OPEN if node.is_available else DeviceState.DRAINED
    devices = (Device(model, state) for model, count in node.gpus.items() for _ in range(count))
    return Node(node.name, tuple(devices))


def running_job(
    record: jobs.Job, policy: Policy, fleet: Mapping[str, Node], *, is_spared: bool = False
) -> RunningJob | None:
    """Return None if it is on none of the fleet's nodes. A spared job is never reclaimed."""
    hosts = [fleet[name] for name in record.nodes if name in fleet]
    placement = tuple(
        Binding(name, (), Task(count)) for name, count in _spread(record.tres.gpus, hosts).items()
    )
    if not placement:
        return None
    tier = tier_of(policy, record.qos, record.partition)
    job = Job(
        id=record.id,
        team=team_of_job(policy, record.account, record.user),
        user=record.user,
        tier=tier,
        request=Request(tuple(binding.task for binding in placement)),
        submitted_at=record.submit or 0,
        # To stop one component of a heterogeneous job would end the others, which may be busy.
        serving=is_spared or "+" in record.id,
    )
    rules = policy.tier(tier)
    event = Adopted(job, placement, record.start or 0, protected=bool(rules and rules.protected))
    return RunningJob(event=event, snoozed_until=marks.snoozed_until(record.comment), record=record)


def _spread(gpus: int, hosts: Sequence[Node]) -> dict[str, int]:
    """squeue gives only a job's total, so divide that as evenly as its nodes' sizes allow."""
    counts = {}
    for done, node in enumerate(sorted(hosts, key=lambda node: len(node.devices))):
        if count := min(len(node.devices), gpus // (len(hosts) - done)):
            counts[node.name] = count
            gpus -= count
    return counts
