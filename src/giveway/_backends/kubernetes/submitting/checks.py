"""This module refuses a job that a cluster cannot run as it is meant, before anything is made."""

from collections.abc import Iterator

from giveway._backends.cluster_checks import check_job, sweep_tasks
from giveway._backends.job_spec import DEFAULT_SIGNAL, JobSpec
from giveway._backends.option_support import KUBERNETES, PLACES, refuse_unsupported, unsupported
from giveway._kube.translate.keys import MAX_VALUE_LENGTH
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted
from giveway._protocol.task_numbers import TaskNumbers

MOST_TASKS = 1000
"""Each task is a Job with a pending pod, which the API server and the scheduler have to hold."""


def check_spec(spec: JobSpec) -> Iterator[str]:
    """Raise UserError for what would go wrong, and yield a warning for what may be a slip."""
    refuse_unsupported(KUBERNETES, spec)
    if spec.signal not in (DEFAULT_SIGNAL, None):
        advice = "A pod has its notice in a file, and gets SIGTERM when it is stopped"
        raise unsupported(KUBERNETES, "--signal", advice)
    warnings = list(check_job(spec))
    tasks_of(spec)
    _check_text(spec)
    yield from warnings


def tasks_of(spec: JobSpec) -> TaskNumbers | None:
    return sweep_tasks(spec, MOST_TASKS, PLACES[KUBERNETES])


def _check_text(spec: JobSpec) -> None:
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
