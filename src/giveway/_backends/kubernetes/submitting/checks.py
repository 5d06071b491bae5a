"""This module refuses a job that a cluster cannot run as it is meant, before anything is made."""

import math
import time
from collections.abc import Iterator

from giveway._backends.job_spec import DEFAULT_SIGNAL, JobSpec
from giveway._backends.option_support import KUBERNETES, refuse_unsupported, unsupported
from giveway._backends.spec_checks import check_placeholders
from giveway._kube.translate.keys import MAX_VALUE_LENGTH
from giveway._model import mig
from giveway._model.job import Checkpointing
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.task_numbers import TaskNumbers
from giveway._protocol.units import show_duration

MOST_TASKS = 1000
"""Each task is a Job with a pending pod, which the API server and the scheduler have to hold."""

_LATE_BY = 60.0


def check_spec(spec: JobSpec) -> Iterator[str]:
    """Raise UserError for what would go wrong, and yield a warning for what may be a slip."""
    refuse_unsupported(KUBERNETES, spec)
    if spec.signal not in (DEFAULT_SIGNAL, None):
        advice = "A pod has its notice in a file, and gets SIGTERM when it is stopped"
        raise unsupported(KUBERNETES, "--signal", advice)
    if spec.requeue_at_limit and not spec.requeue:
        raise UserError("--requeue-at-limit and --no-requeue cannot go together. Drop one.")
    _check_text(spec)
    _check_gpus(spec)
    try:
        Checkpointing.parse(spec.checkpoint)
    except ValueError as error:
        raise UserError(f"--checkpoint: {error}") from None
    if spec.array and spec.each:
        raise UserError("--array and --each cannot go together. For seeds: --each seed=1,2,3")
    if tasks_of(spec) is None and spec.at_once:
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


def tasks_of(spec: JobSpec) -> TaskNumbers | None:
    """Return the numbers of a sweep's tasks, or None for a single job."""
    if not (spec.array or spec.each):
        return None
    numbers = TaskNumbers.parse(spec.array or "")
    size = len(numbers) or math.prod(len(values) for _, values in spec.each)
    if size > MOST_TASKS:
        count = f"{size:,}" if size < 10**18 else "far more"
        raise UserError(
            f"on Kubernetes a sweep has at most {MOST_TASKS:,} tasks, and this one has {count}. "
            "Submit it in parts, or give each task more to do."
        )
    return numbers or TaskNumbers.of(range(1, size + 1))


def _check_text(spec: JobSpec) -> None:
    for option in ("name", "team", "tier", "escalate", "image"):
        if (text := getattr(spec, option)) is not None and not (text and text.isprintable()):
            raise UserError(f"--{option} is empty, or has a character that cannot be printed.")
    if len(spec.name or "") > MAX_VALUE_LENGTH:
        raise UserError(f"--name may have {MAX_VALUE_LENGTH} characters at most.")
    if spec.image and spec.image.split() != [spec.image]:
        raise UserError(f"--image: {quoted(spec.image)} has a space, which no image's name has.")
    values = (value for _, values in spec.each for value in values)
    paths = (spec.checkpoint_dir or "", *(volume.path for volume in spec.volumes))
    for text in (*spec.command, *values, *paths, *(spec.env or {}).values(), *spec.gpu_models):
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"{quoted(text)} is not UTF-8, and a pod takes nothing else.") from None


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
