"""This module finds waste among the GPUs that running jobs hold: one finding a job, at most."""

from collections.abc import Iterator
from typing import NamedTuple

from giveway._audit.findings.finding import Basis, Finding, FindingKind, UncountedGpus
from giveway._audit.findings.utilization import Utilization
from giveway._audit.fleet import SETTLING_TIME, Allocation, Fleet, RunningJob, is_snapshot
from giveway._model import mig
from giveway._model.resources import WHOLE
from giveway._policy.schema import IdleRules
from giveway._protocol.units import count_of, show_duration, show_memory

_MIN_HISTORY = 0.9
"""A job is called too large only once this much of the policy's idle time has been measured."""
_DELETE_THE_CLAIM = (
    "Delete the claim, unless a pod is about to use it. Nothing else frees its GPUs."
)
_MEMORY_HEADROOM = 1.2
_TIME_SLICE_COUNTS = (4, 2)
_MAX_SHARED_UTILIZATION = 50
"""Time-slices wait for each other, so a shared GPU is filled only to this per cent."""


class _Waste(NamedTuple):
    """This is a finding before its GPUs have been counted by model."""

    kind: FindingKind
    gpus: int
    evidence: str
    advice: str
    basis: Basis = Basis.SNAPSHOT


class _SliceOption(NamedTuple):
    """This is a slice that would serve a job, with its size in thousandths of a GPU."""

    size: int
    advice: str


def find_in_running_jobs(
    fleet: Fleet,
    utilizations: dict[RunningJob, Utilization | None],
    rules: IdleRules,
    uncounted: UncountedGpus,
) -> Iterator[Finding]:
    snapshot = is_snapshot(fleet.spans)
    for job in fleet.running:
        utilization = utilizations[job]
        waste = None
        if utilization is None or utilization.is_idle:
            waste = _not_running(job) or _half_placed(job, fleet.at)
        if waste is None and utilization is not None:
            waste = _in_telemetry(job, utilization, rules, snapshot=snapshot)
        if waste and fleet.slurm:
            waste = waste._replace(advice=_advice_on_slurm(job, waste))
        if waste:
            gpus = uncounted.take(job, waste.gpus)
            yield Finding(
                waste.kind, job.id, job.team, gpus, waste.evidence, waste.advice, waste.basis
            )


def _advice_on_slurm(job: RunningJob, waste: _Waste) -> str:
    if waste.kind is FindingKind.UNUSED_CARDS:
        return f"{waste.advice} The option is --gpus or --gres."
    if waste.kind is FindingKind.SLICEABLE:
        return f"{waste.advice} List such instances in gres.conf, and ask for one with --gres."
    if job.not_running_reason:
        return "Resume or requeue it. Suspending a job, as PreemptMode=SUSPEND does, frees no GPU."
    return (
        f"Ask its owner, or end it with 'scancel {job.id}'. 'giveway serve --slurm' can reclaim "
        "such jobs, after warning their owners."
    )


def _not_running(job: RunningJob) -> _Waste | None:
    if not job.not_running_reason:
        return None
    advice = (
        "Fix or delete the pod. It keeps its GPUs until all its containers have ended for good."
    )
    if not job.has_pods:
        advice = _DELETE_THE_CLAIM
    return _Waste(FindingKind.IDLE, job.gpus, f"{job.not_running_reason}.", advice)


def _half_placed(job: RunningJob, now: float) -> _Waste | None:
    held_for = now - job.started_at
    if not job.missing_pods or held_for < SETTLING_TIME:
        return None
    evidence = (
        f"It has held GPUs for {show_duration(held_for)}, and cannot work without "
        f"{count_of(job.missing_pods, 'more pod')}."
    )
    advice = "Use gang scheduling, which starts all of a job's pods or none, as Giveway does."
    return _Waste(FindingKind.HALF_PLACED, job.gpus, evidence, advice)


def _in_telemetry(
    job: RunningJob, utilization: Utilization, rules: IdleRules, *, snapshot: bool
) -> _Waste | None:
    if idle := _idle(job, utilization, rules, snapshot=snapshot):
        return idle
    has_been_busy = utilization.peak >= rules.below
    is_measured = snapshot or utilization.measured_for >= rules.after * _MIN_HISTORY
    if not has_been_busy or not is_measured:
        return None
    return _unused_devices(job, utilization, rules) or _sliceable(job, utilization)


def _idle(
    job: RunningJob, utilization: Utilization, rules: IdleRules, *, snapshot: bool
) -> _Waste | None:
    if not utilization.is_idle:
        return None
    idle_for = max(utilization.idle_for, job.idle_for)
    if idle_for >= rules.after:
        basis = Basis.HISTORY
        # The span in which it was last busy counts for nothing, so the time is a floor.
        evidence = f"It has been under {rules.below:g}% busy for at least {show_duration(idle_for)}"
    elif snapshot:
        basis = Basis.SNAPSHOT
        evidence = f"It is {utilization.peak:.0f}% busy at this moment"
    else:
        return None
    latest = job.usage[-1]
    if latest and latest.memory:
        evidence += f", with {show_memory(latest.memory)} of GPU memory in use"
    return _Waste(FindingKind.IDLE, job.gpus, f"{evidence}.", _advice_for_idle(job), basis)


def _advice_for_idle(job: RunningJob) -> str:
    if not job.has_pods:
        return _DELETE_THE_CLAIM
    if job.interactive:
        return "Stop the notebook or shell. Idle reclaim can do that, after warning its owner."
    if job.serving:
        return "If it often has no traffic for hours, scale it to zero or give it a GPU slice."
    return "See whether it is stuck, or stop it. Idle reclaim can stop it, after warning its owner."


def _unused_devices(job: RunningJob, utilization: Utilization, rules: IdleRules) -> _Waste | None:
    devices = sum(allocation.devices for allocation in job.allocations)
    unused = utilization.idle_devices
    if not 0 < unused < devices:
        return None
    period, basis = _period_of(utilization)
    evidence = f"{unused} of its {devices} GPUs did not reach {rules.below:g}% busy {period}."
    advice = f"Request {count_of(devices - unused, 'GPU')}, or make the program use them all."
    return _Waste(FindingKind.UNUSED_CARDS, job.gpus * unused // devices, evidence, advice, basis)


def _sliceable(job: RunningJob, utilization: Utilization) -> _Waste | None:
    allocation = job.allocations[0]
    if job.gpus != WHOLE or allocation.devices != 1:
        return None
    if utilization.peak_memory is None or utilization.mean is None:
        return None
    memory = utilization.peak_memory * _MEMORY_HEADROOM
    option = _smallest_mig_slice(allocation, memory, utilization.peak)
    option = option or _smallest_time_slice(allocation, memory, utilization.mean)
    if option is None:
        return None

    period, basis = _period_of(utilization)
    busy = f"{utilization.peak:.0f}% busy"
    if basis is Basis.HISTORY:
        busy += f" ({utilization.mean:.0f}% on average)"
    evidence = (
        f"It was at most {busy} {period}, and used at most "
        f"{show_memory(utilization.peak_memory)} of GPU memory."
    )
    return _Waste(FindingKind.SLICEABLE, WHOLE - option.size, evidence, option.advice, basis)


def _smallest_mig_slice(allocation: Allocation, memory: float, peak: float) -> _SliceOption | None:
    family = mig.family_of(allocation.model, allocation.memory)
    if not family:
        return None
    for profile in family.profiles:
        if profile.compute == family.compute:
            break
        if memory <= profile.memory and peak <= 100 * profile.compute / family.compute:
            size = mig.slice_of(allocation.model, profile.name).size
            return _SliceOption(size, f"Request the MIG profile {profile.name}.")
    return None


def _smallest_time_slice(allocation: Allocation, memory: float, mean: float) -> _SliceOption | None:
    device_memory = allocation.memory
    if not device_memory and (family := mig.family_of(allocation.model)):
        device_memory = family.profiles[-1].memory
    for count in _TIME_SLICE_COUNTS:
        if memory * count <= device_memory and mean * count <= _MAX_SHARED_UTILIZATION:
            advice = f"Request a time-slice of a GPU that is shared {count} ways."
            return _SliceOption(WHOLE // count, advice)
    return None


def _period_of(utilization: Utilization) -> tuple[str, Basis]:
    """Return the time that was measured, in words and as a basis."""
    if utilization.measured_for:
        return f"over {show_duration(utilization.measured_for)}", Basis.HISTORY
    return "in this snapshot", Basis.SNAPSHOT
