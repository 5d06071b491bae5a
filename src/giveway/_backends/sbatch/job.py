"""This module makes a job of a batch script and of the options that were given beside it."""

import os
from collections.abc import Collection
from datetime import datetime

from giveway._backends.job_spec import JobSpec
from giveway._backends.sbatch import environment, notations, options
from giveway._backends.sbatch.directives import Script, error_at, read_script
from giveway._backends.sbatch.resources import allocate
from giveway._backends.sbatch.settings import Settings
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted

_LONGEST_NAME = 100


def job_of_script(spec: JobSpec, given: Collection[str]) -> tuple[JobSpec, list[str]]:
    """Return the job that runs a batch script, and the warnings about it.

    `spec.command` is the script and its arguments. What `spec` sets wins over the script. `given`
    names those of "cpu", "memory", "checkpoint" and "signal" that are set, if only to a default.
    """
    if spec.interactive:
        raise UserError("--sbatch and -it cannot go together: a batch script has no terminal.")
    try:
        submitted_in = os.getcwd()
    except OSError:
        raise UserError("the current folder no longer exists. Change to one that does.") from None
    path, *arguments = spec.command
    script = read_script(path)
    settings = Settings(script)
    _check_supported(settings)

    spec = spec._replace(
        command=[*_interpreter_of(script), os.path.abspath(path), *arguments],
        folder=settings.take("chdir", _folder),
        name=_name(settings, spec, path),
        requeue=spec.requeue and _may_requeue(settings, spec),
    )
    spec, of_resources = allocate(settings, spec, given)
    spec = _with_array(settings, spec)
    spec = _with_waiting(settings, spec)
    spec = _with_time_limit(settings, spec, given)
    spec = _with_deadline(settings, spec)
    spec = _with_output(settings, spec)
    of_slurm = environment.variables_of(spec, submitted_in) | of_resources
    variables = {name: str(value) for name, value in of_slurm.items()}
    variables |= environment.exported_variables(settings)
    variables |= environment.variables_for_srun(script, variables)
    warnings = [*settings.warnings(), *map(one_line, environment.unmet_needs(script, variables))]
    return spec._replace(variables=variables), warnings


def _check_supported(settings: Settings) -> None:
    for option, cause in options.REFUSED.items():
        if option in settings:
            raise settings.refusal(option, cause)
    if settings.take("input", str) not in (None, os.devnull):
        raise settings.refusal("input", "a job gets no standard input. Read the file in the script")


def _interpreter_of(script: Script) -> list[str]:
    """The interpreter is called by name, so that the script need not be executable."""
    program, *argument = script.interpreter
    if not (os.path.isfile(program) and os.access(program, os.X_OK)):
        raise error_at(script.path, 1, f"there is no interpreter {quoted(program)} here.")
    return [os.path.abspath(program), *argument]


def _folder(text: str) -> str:
    if not os.path.isdir(text):
        raise ValueError("there is no such folder")
    return os.path.abspath(text)


def _name(settings: Settings, spec: JobSpec, path: str) -> str:
    stated = settings.take("job-name", str)
    return spec.name or stated or one_line(os.path.basename(path))[:_LONGEST_NAME]


def _may_requeue(settings: Settings, spec: JobSpec) -> bool:
    settings.settle("requeue", "no-requeue")
    if settings.peek("requeue"):
        settings.remark("requeue", "it is requeued in the usual way")
    return spec.requeue_at_limit or settings.last_of("requeue", "no-requeue") != "no-requeue"


def _with_array(settings: Settings, spec: JobSpec) -> JobSpec:
    if spec.array:
        settings.settle("array")
    elif array := settings.take("array", notations.array):
        numbers, cap = array
        return spec._replace(array=numbers, at_once=spec.at_once or cap)
    return spec


def _with_waiting(settings: Settings, spec: JobSpec) -> JobSpec:
    if spec.after or spec.after_any:
        settings.settle("dependency")
    elif awaited := settings.take("dependency", notations.dependencies):
        spec = spec._replace(after=awaited.after, after_any=awaited.after_any)
    if spec.begin is not None:
        settings.settle("begin")
        return spec
    begin = settings.take("begin", lambda text: notations.begin(text, datetime.now()))
    return spec._replace(begin=begin)


def _with_time_limit(settings: Settings, spec: JobSpec, given: Collection[str]) -> JobSpec:
    """Slurm signals ahead of its limit. Giveway gives notice at its limit, and then a grace."""
    early = None
    if "checkpoint" in given and spec.checkpoint != "on-notice":
        settings.settle("signal")
    elif early := settings.take("signal", notations.early_signal):
        spec = spec._replace(
            checkpoint="on-notice",
            signal=spec.signal if "signal" in given else early.number,
            grace=early.lead if spec.grace is None else spec.grace,
        )

    if spec.time_limit is not None:
        settings.settle("time")
        return spec
    limit = settings.take("time", notations.time_limit)
    if not (limit and early):
        return spec._replace(time_limit=limit)
    if early.lead >= limit:
        raise settings.refusal("signal", "it would be due as the job starts. Raise --time")
    return spec._replace(time_limit=limit - early.lead)


def _with_deadline(settings: Settings, spec: JobSpec) -> JobSpec:
    if spec.deadline is not None:
        settings.settle("deadline")
        return spec
    deadline = settings.take("deadline", lambda text: notations.begin(text, datetime.now()))
    if deadline is None:
        return spec
    if deadline <= datetime.now().timestamp():
        raise settings.refusal("deadline", "it has passed")
    if spec.time_limit is None:
        settings.remark("deadline", "it is ignored, since a deadline needs --time")
        return spec
    settings.remark("deadline", "unlike Slurm, Giveway does not remove a job that misses it")
    return spec._replace(deadline=deadline)


def _with_output(settings: Settings, spec: JobSpec) -> JobSpec:
    if spec.output:
        settings.settle("output")
    default = "slurm-{job}_{task}.out" if environment.is_sweep(spec) else "slurm-{job}.out"
    output = spec.output or environment.file_name(settings, "output", spec) or default
    errors = environment.file_name(settings, "error", spec)
    if settings.peek("open-mode") == "append":
        settings.settle("open-mode")
    return spec._replace(output=output, error_output=None if errors == output else errors)
