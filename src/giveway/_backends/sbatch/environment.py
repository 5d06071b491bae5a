"""This module gives a batch script the variables and file names that it would have under Slurm."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping

from giveway._backends.job_spec import JobSpec
from giveway._backends.sbatch import notations
from giveway._backends.sbatch.directives import Script
from giveway._backends.sbatch.settings import Settings
from giveway._protocol.task_numbers import TaskNumbers

_COMMANDS_FOLDER = os.path.join(os.path.dirname(__file__), "bin")
_NO_TASK = str(2**32 - 2)
"""Slurm puts this for %a in a job that is no array."""
_SYMBOL = r"%([0-9]*)([%AabJjNnrSstux])"
_SLURMS_COMMANDS = r"(?<![\w./-])(sacct|salloc|sbatch|scancel|scontrol|sinfo|squeue)[ \t]"
_VARIABLES_NAMED = 10


def is_sweep(spec: JobSpec) -> bool:
    return bool(spec.array or spec.each)


def _job_number(spec: JobSpec) -> str:
    """Scripts and libraries do sums with a job's id, so the task 7.3 has the number 700003."""
    return "{job}0000{task}" if is_sweep(spec) else "{job}"


def _hostname() -> str:
    return os.uname().nodename.partition(".")[0]


def variables_of(spec: JobSpec, submitted_in: str) -> dict[str, object]:
    """Return the variables that say which job this is, and where. The server fills placeholders."""
    variables: dict[str, object] = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), _job_number(spec)),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), _hostname()),
        **dict.fromkeys(("SLURM_JOB_NUM_NODES", "SLURM_NNODES"), 1),
        **dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID"), 0),
        "SLURM_JOB_NAME": "{name}",
        "SLURM_JOB_USER": "{user}",
        "SLURM_SUBMIT_DIR": submitted_in,
        "SLURM_SUBMIT_HOST": os.uname().nodename,
    }
    if is_sweep(spec):
        variables |= {"SLURM_ARRAY_JOB_ID": "{job}", "SLURM_ARRAY_TASK_ID": "{task}"}
    if spec.array:
        numbers = TaskNumbers.parse(spec.array)
        _, _, step = spec.array.partition(":")
        variables |= {
            "SLURM_ARRAY_TASK_COUNT": len(numbers),
            "SLURM_ARRAY_TASK_MIN": numbers.first,
            "SLURM_ARRAY_TASK_MAX": max(numbers),
            "SLURM_ARRAY_TASK_STEP": step if step.isdecimal() else 1,
        }
    return variables


def exported_variables(settings: Settings) -> dict[str, str]:
    """Return what --export sets."""
    entries = settings.take("export", notations.exported) or ["ALL"]
    if "ALL" not in map(str.upper, entries):
        settings.remark("export", "the job gets the rest of your environment too")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def variables_for_srun(script: Script, exported: Mapping[str, str]) -> dict[str, str]:
    """Return the variables by which the script finds Giveway's srun."""
    path = exported.get("PATH", os.environ.get("PATH", os.defpath))
    variables = {"PATH": f"{_COMMANDS_FOLDER}:{path}"}
    # A login shell's profile may replace PATH, but leaves an exported function alone.
    if re.search(r"bash (-[a-z]*l|--login)", " ".join(script.interpreter)):
        srun = shlex.quote(os.path.join(_COMMANDS_FOLDER, "srun"))
        variables["BASH_FUNC_srun%%"] = f'() {{ {srun} "$@"; }}'
    return variables


def file_name(settings: Settings, option: str, spec: JobSpec) -> str | None:
    """Return --output or --error with Giveway's placeholders in place of Slurm's symbols."""
    pattern = settings.take(option, str)
    if pattern is None:
        return None
    if not pattern:
        raise settings.refusal(option, "it names no file")
    if "$" in pattern or pattern.startswith("~"):
        settings.remark(option, "as under Slurm, neither $ nor ~ is expanded")
    if "\\" in pattern:
        return pattern.replace("\\", "")
    values = {
        **dict.fromkeys("Jj", _job_number(spec)),
        **dict.fromkeys("nt", "0"),
        "%": "%",
        "A": "{job}",
        "a": "{task}" if is_sweep(spec) else _NO_TASK,
        "N": _hostname(),
        "s": "batch",
        "u": "{user}",
        "x": "{name}",
    }
    symbols = re.findall(_SYMBOL, pattern)
    for _, letter in symbols:
        if letter not in values:
            raise settings.refusal(option, f"Giveway has no %{letter}. Remove it")
    if any(width and letter in "AaJjnt" for width, letter in symbols):
        settings.remark(option, "numbers are not padded with zeros")
    return re.sub(_SYMBOL, lambda symbol: values[symbol[2]], pattern)


def unmet_needs(script: Script, variables: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each thing of Slurm's that the script counts on, and will not find."""
    code = re.sub(r"(?m)^[ \t]*#.*", "", script.text)
    # One that is followed by :- has a default, and one that is assigned is the script's own.
    used = set(re.findall(r"\$\{?(SLURM_\w+)\b(?!:?[-=+])", code))
    used |= {"SLURM_RESTART_COUNT"} if "SLURM_RESTART_COUNT" in code else set()
    assigned = re.findall(r"\b(SLURM_\w+)=", code)
    if missing := sorted(used.difference(variables, os.environ, assigned))[:_VARIABLES_NAMED]:
        hint = " GIVEWAY_ATTEMPT counts attempts, from 1." if "SLURM_RESTART_COUNT" in used else ""
        yield f"{script.path} uses {', '.join(missing)}, which this job will not have.{hint}"
    if commands := sorted(set(re.findall(_SLURMS_COMMANDS, code))):
        hint = " For a requeue at the time limit, pass --requeue-at-limit."
        yield (
            f"{script.path} calls {', '.join(commands)}. Of Slurm's commands, Giveway has only "
            f"srun, and the real ones would take this job's id for that of a job of Slurm's."
            f"{hint if 'scontrol requeue' in code else ''}"
        )
    if overrides := sorted(name for name in os.environ if name.startswith("SBATCH_")):
        yield f"Giveway ignores {', '.join(overrides[:_VARIABLES_NAMED])}, which sbatch would read."
