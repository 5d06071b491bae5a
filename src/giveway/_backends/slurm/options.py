"""This module checks a job, and says with which options Slurm is asked for it."""

import math
import re
import time
from collections.abc import Iterator

from giveway._backends.cluster_checks import check_job
from giveway._backends.job_spec import JobSpec
from giveway._backends.option_support import SLURM, refuse_unsupported, unsupported
from giveway._backends.sbatch.directives import Directive, Script, error_at
from giveway._backends.slurm.finding import Finder
from giveway._backends.slurm.records import Plan, name_of
from giveway._backends.slurm.resources import cpus_and_memory
from giveway._policy.slurm import slurm_name
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.quoting import quoted
from giveway._protocol.units import show_duration
from giveway._slurm import notice
from giveway._slurm.commands import NoAccountingError

_REFUSED_DIRECTIVES = {
    "wrap": "the script is the command. Remove the line",
    "wait": "Giveway follows the job itself. Remove the line, and leave out -d",
    "test-only": "Remove the line, and pass --dry-run",
    "quiet": "sbatch would not print the job's id. Remove the line",
    "cluster": "Giveway follows the jobs of one cluster. Remove the line",
    "clusters": "Giveway follows the jobs of one cluster. Remove the line",
}
_OF_GPUS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_OF_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")


def check_spec(spec: JobSpec) -> Iterator[str]:
    """Raise UserError for what would go wrong, and yield a warning for what may be a slip."""
    refuse_unsupported(SLURM, spec)
    yield from check_job(spec)
    if spec.retries and not spec.requeue:
        raise UserError("on Slurm a retry is a requeue, so --retries cannot go with --no-requeue.")
    if spec.grace and spec.time_limit and spec.grace >= whole_minutes(spec.time_limit):
        raise UserError(
            "on Slurm the grace is the last part of the time limit, so --grace must be shorter."
        )
    if (spec.grace or 0) > notice.MAX_SECONDS_BEFORE_LIMIT:
        raise UserError("on Slurm, --grace may be 18 hours at most.")
    if spec.time_limit and spec.time_limit % 60:
        limit = show_duration(whole_minutes(spec.time_limit))
        yield f"Slurm counts whole minutes, so the time limit is {limit}."
    if spec.interactive:
        _check_terminal(spec)
    if spec.sbatch and spec.gpus is None and (spec.gpu_models or spec.mig):
        raise UserError("with --sbatch on Slurm, --gpu-model and --mig need --gpus too.")


def _check_terminal(spec: JobSpec) -> None:
    given = {
        "--sbatch": spec.sbatch,
        "a sweep": spec.array or spec.each,
        "--retries": spec.retries,
        "--requeue-at-limit": spec.requeue_at_limit,
        "--output": spec.output,
        "--on-exit": spec.on_exit,
        "--checkpoint on-notice": spec.checkpoint == "on-notice",
        "--grace": spec.grace,
    }
    for option in (option for option, value in given.items() if value):
        raise unsupported(SLURM, f"-it with {option}", "Drop one")


def needs_supervisor(spec: JobSpec) -> bool:
    """A batch script is left to Slurm, unless it is given an option that Slurm lacks."""
    if spec.sbatch:
        is_noticed = spec.checkpoint == "on-notice" or spec.requeue_at_limit or spec.grace
        return bool(is_noticed or spec.retries or spec.output)
    return not spec.interactive


def whole_minutes(seconds: float) -> float:
    return math.ceil(seconds / 60) * 60


def grace_of(spec: JobSpec) -> float:
    usual = min(notice.SECONDS_BEFORE_LIMIT, whole_minutes(spec.time_limit or 86400) / 2)
    return usual if spec.grace is None else spec.grace


def common_options(spec: JobSpec) -> list[str]:
    """Return the options that sbatch and srun share. Each is one word, whatever its value holds."""
    options = [*account_options(spec), *cpus_and_memory(spec)]
    if spec.name or not spec.sbatch:
        options.append(f"--job-name={name_of(spec)}")
    if not spec.sbatch:
        options.append("--export=ALL")
    if spec.time_limit:
        options.append(f"--time={whole_minutes(spec.time_limit) // 60:.0f}")
    if spec.begin and (wait := math.ceil(spec.begin - time.time())) > 0:
        options.append(f"--begin=now+{wait}")  # A date would depend on the time zone.
    return options


def account_options(spec: JobSpec) -> list[str]:
    named = {"qos": spec.tier, "account": spec.team}
    return [f"--{option}={slurm_name(name)}" for option, name in named.items() if name]


def batch_options(plan: Plan) -> list[str]:
    spec = plan.spec
    options = []
    if plan.tasks:
        options.append(f"--array={plan.tasks}{f'%{spec.at_once}' if spec.at_once else ''}")
    if not spec.sbatch:
        options += [f"--chdir={spec.folder}", "--output=/dev/null", "--error=/dev/null"]
    if plan.is_supervised:
        # B: signals the batch script alone, which passes the notice on as one machine would.
        options += [f"--signal=B:{notice.SIGNAL}@{math.ceil(plan.grace)}", "--open-mode=append"]
    if not spec.requeue:
        options.append("--no-requeue")
    elif plan.is_supervised:
        options.append("--requeue")
    return options


def directive_lines(script: Script, spec: JobSpec) -> Iterator[str]:
    """Yield a script's #SBATCH lines, but for those that would clash with the options given."""
    if not needs_supervisor(spec) and all(each.option != "signal" for each in script.directives):
        yield f"#SBATCH {notice.HARMLESS_NOTICE}"
    replaced = [*(_OF_MEMORY if spec.memory else ()), *(["cpus-per-gpu"] if spec.cpu else ())]
    for directive in script.directives:
        cause = _REFUSED_DIRECTIVES.get(directive.option)
        if directive.option == "signal" and needs_supervisor(spec):
            cause = "with these options Giveway gives the notice. Pass its --signal and --grace"
        if cause:
            raise error_at(script.path, directive.line, f"{directive}: {cause}.")
        if spec.gpus is not None and directive.option in _OF_GPUS:
            if directive.option == "gres" and not re.fullmatch("gpu[^,]*", directive.value or ""):
                cause = "--gpus would replace it. Change the line, and leave the option out"
                raise error_at(script.path, directive.line, f"{directive}: {cause}.")
        elif directive.option not in replaced:
            yield _line_of(directive)


def _line_of(directive: Directive) -> str:
    escaped = re.sub(r'(["\\])', r"\\\1", str(directive))
    return f'#SBATCH "{escaped}"'


def check_names(finder: Finder, tier: str | None, team: str | None) -> None:
    """Where accounts are not enforced, Slurm puts its default in place of a wrong name."""
    if (tier or team) and not finder.config.has_accounting:
        option = "--tier is a QOS" if tier else "--team is an account"
        raise NoAccountingError(
            f"{option} on Slurm, and this cluster has none. That needs slurmdbd, and "
            "AccountingStorageType=accounting_storage/slurmdbd in slurm.conf."
        )

    def listed(*words: str) -> list[str]:
        return [name for name, *_ in finder.cluster.accounting_rows(*words)]

    if tier and slurm_name(tier) not in (known := listed("qos", "format=name")):
        raise UserError(f"--tier: Slurm has no QOS {quoted(tier)}. {suggest(tier, known)}")
    if team:
        own = listed("associations", f"users={finder.user}", "format=account")
        if slurm_name(team) not in own:
            advice = suggest(team, own) if own else "Slurm's admin can add you, with sacctmgr."
            raise UserError(f"--team: you are in no account {quoted(team)} on Slurm. {advice}")


def lacks_notice_of_preemption(finder: Finder) -> bool:
    config = finder.config
    settings = (notice.PREEMPT_SETTING, notice.OLD_PREEMPT_SETTING)
    preempts = config.get("PreemptType") not in ("", "preempt/none")
    return preempts and not any(word in config.words(key) for key, word in settings)
