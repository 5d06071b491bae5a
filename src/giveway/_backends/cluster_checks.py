"""This module makes the checks of a job that a machine's server makes, for a cluster's backend."""

import math
import time
from collections.abc import Iterator

from giveway._backends.job_spec import JobSpec
from giveway._backends.spec_checks import check_placeholders
from giveway._model import mig
from giveway._model.job import Checkpointing
from giveway._protocol.errors import UserError
from giveway._protocol.task_numbers import TaskNumbers
from giveway._protocol.units import show_duration

_LATE_BY = 60.0


def check_job(spec: JobSpec) -> Iterator[str]:
    """Raise UserError for what would go wrong, and yield a warning for what may be a slip."""
    if spec.requeue_at_limit and not spec.requeue:
        raise UserError("--requeue-at-limit and --no-requeue cannot go together. Drop one.")
    for option in ("name", "team", "tier", "escalate", "image"):
        if (text := getattr(spec, option)) is not None and not (text and text.isprintable()):
            raise UserError(f"--{option} is empty, or has a character that cannot be printed.")
    _check_gpus(spec)
    try:
        Checkpointing.parse(spec.checkpoint)
    except ValueError as error:
        raise UserError(f"--checkpoint: {error}") from None
    if spec.array and spec.each:
        raise UserError("--array and --each cannot go together. For seeds: --each seed=1,2,3")
    if spec.at_once and not (spec.array or spec.each):
        raise UserError("--at-once is for a sweep. Add --array or --each.")
    if spec.deadline is not None and spec.deadline <= time.time():
        raise UserError("the deadline has passed. Give a later one.")
    if spec.escalate and spec.deadline is None:
        raise UserError("--escalate is for a job with a deadline. Add --deadline.")
    if spec.requeue_at_limit and spec.time_limit is None:
        yield "--requeue-at-limit does nothing unless the job's tier has a time limit."
    if spec.begin is not None and (ago := time.time() - spec.begin) > _LATE_BY:
        yield f"the time of --begin was {show_duration(ago)} ago, so the job does not wait for it."
    yield from check_placeholders(spec)


def sweep_tasks(spec: JobSpec, most: int, place: str) -> TaskNumbers | None:
    """Return the numbers of a sweep's tasks, or None for a single job."""
    if not (spec.array or spec.each):
        return None
    numbers = TaskNumbers.parse(spec.array or "")
    size = len(numbers) or math.prod(len(values) for _, values in spec.each)
    if size > most:
        count = f"{size:,}" if size < 10**18 else "far more"
        raise UserError(
            f"on {place} a sweep has at most {most:,} tasks, and this one has {count}. "
            "Submit it in parts, or give each task more to do."
        )
    return numbers or TaskNumbers.of(range(1, size + 1))


def _check_gpus(spec: JobSpec) -> None:
    if spec.gpus == 0 and (spec.gpu_memory or spec.isolated or spec.mig or spec.gpu_models):
        raise UserError("--gpus 0 asks for no GPU, and another option describes one. Drop one.")
    if spec.gpu_share and (spec.gpu_memory or spec.isolated or spec.mig):
        raise UserError(
            "a share in --gpus cannot go with --gpu-memory, --isolated or --mig. Drop one."
        )
    if not spec.mig:
        return
    if max(spec.gpus or 0, spec.nodes or 0) > 1:
        raise UserError(
            "a job can have only one MIG slice, since NCCL does not work across slices. "
            "Ask for a larger profile, or drop --mig to get whole GPUs."
        )
    try:
        mig.parse_profile(spec.mig)
    except ValueError as error:
        raise UserError(f"--mig: {error}") from None
