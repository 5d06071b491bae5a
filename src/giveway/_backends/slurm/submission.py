"""This module submits a job with sbatch, or starts one in a terminal with srun.

Slurm is given a short script that names the job's record. The command is in that record, so no
shell, and no parser of Slurm's, ever reads it.
"""

import contextlib
import functools
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from giveway._backends.cluster_checks import sweep_tasks
from giveway._backends.job_spec import JobSpec
from giveway._backends.local_submission import check_programs, current_folder
from giveway._backends.option_support import PLACES, SLURM, unsupported
from giveway._backends.protocol import Remark
from giveway._backends.sbatch import notations
from giveway._backends.sbatch.directives import Script, error_at, parse_script, read_script
from giveway._backends.slurm import options, variables
from giveway._backends.slurm.dependencies import dependencies_of
from giveway._backends.slurm.finding import Finder
from giveway._backends.slurm.records import HOOK_SCRIPT, WITHDRAWN, Plan, Record, old_records, root
from giveway._backends.slurm.refusals import explained
from giveway._backends.slurm.reports import FAILED_DEPENDENCY
from giveway._backends.slurm.resources import size_of
from giveway._protocol.command.script_changes import fingerprints
from giveway._protocol.errors import TRY_AGAIN, UserError
from giveway._protocol.quoting import one_line
from giveway._protocol.task_numbers import MOST_TASKS, TaskNumbers
from giveway._protocol.units import count_of, show_duration
from giveway._slurm.commands import Commands, SlurmError, UnreachableError, missing_command
from giveway._slurm.places import NO_ESTIMATE

DEPENDENTS = "dependents"
"""These notes name the jobs that were submitted to run after a job's success."""

_RUNNER = "giveway._backends.slurm.programs.runner"
_HOOK = "giveway._backends.slurm.programs.hook"
_HOOK_MINUTES = 5


class Submission:
    """A Submission is one job on its way to Slurm. Making one checks the job."""

    def __init__(
        self, finder: Finder, remark: Remark, spec: JobSpec, earlier: Plan | None = None
    ) -> None:
        """With `earlier`, it runs again with those tasks, that script and those checkpoints."""
        self._finder = finder
        self._remark = remark
        self._script: Script | None = None
        if spec.sbatch:
            path, text = spec.command[0], earlier and earlier.script
            self._script = parse_script(path, text) if text else read_script(path)
            spec = _with_array_of(self._script, spec)
        for warning in options.check_spec(spec):
            if not earlier:
                remark(f"warning: {warning}")
        check_programs(spec._replace(command=[sys.executable]) if spec.sbatch else spec)
        if spec.folder and not os.path.isdir(spec.folder):
            raise UserError(one_line(f"the job's folder, {spec.folder}, no longer exists."))
        environment = os.environ if spec.environment is None else spec.environment
        spec = spec._replace(
            folder=spec.folder or current_folder(),
            environment=variables.for_submission(environment),
            time_limit=spec.time_limit and options.whole_minutes(spec.time_limit),
        )
        options.check_names(finder, spec.tier, spec.team)
        if spec.checkpoint == "on-notice" and options.lacks_notice_of_preemption(finder):
            remark(
                "warning: this cluster gives a job no notice of a preemption, since its slurm.conf "
                "lacks send_user_signal. 'giveway export slurm' prints the settings."
            )
        self._options = options.common_options(spec)
        nodes, gpus_per_node = self._add_size(spec)
        self._dependencies = dependencies_of(spec, finder)
        self._commands = Commands(spec.environment)
        self._plan = Plan(
            spec=spec,
            user=finder.user,
            cluster=finder.config.cluster_name,
            tasks=earlier.tasks if earlier else self._tasks_of(spec),
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            grace=options.grace_of(spec),
            is_supervised=options.needs_supervisor(spec),
            checkpoints=earlier.checkpoints if earlier else "",
            fingerprints=earlier.fingerprints if earlier else self._fingerprints(spec),
            script=self._script.text if self._script else None,
        )

    def _add_size(self, spec: JobSpec) -> tuple[int, int | None]:
        """Return on how many nodes the command is to be started, and the GPUs on each."""
        if self._script is None:
            size = size_of(spec, self._finder.cluster)
            if spec.interactive and size.nodes > 1:
                raise unsupported(SLURM, "-it on several nodes", "Use salloc")
            self._options += size.options
            return size.nodes, size.gpus_per_node
        stated = [each.value for each in self._script.directives if each.option == "nodes"]
        if spec.gpus is not None:
            nodes = spec.nodes or next((int(n) for n in stated[::-1] if n and n.isdecimal()), None)
            self._options += size_of(spec._replace(nodes=nodes), self._finder.cluster).options
        elif spec.nodes:
            self._options.append(f"--nodes={spec.nodes}")
        return 1, None  # A batch script runs on its first node, and starts the others' work itself.

    def _tasks_of(self, spec: JobSpec) -> str | None:
        tasks = sweep_tasks(spec, MOST_TASKS, PLACES[SLURM])
        if tasks is None:
            return None
        limit = self._finder.config.get("MaxArraySize")
        if limit.isdecimal() and max(tasks) >= int(limit):
            raise UserError(
                f"this cluster's MaxArraySize allows task numbers below {int(limit):,}, and this "
                f"sweep's go up to {max(tasks):,}. Submit it in parts."
            )
        return str(tasks)

    def _fingerprints(self, spec: JobSpec) -> dict[str, int]:
        return {} if spec.sbatch else fingerprints(spec.command, spec.folder or "")

    def dry_run(self) -> list[str]:
        plan = self._plan
        words = ["sbatch", *self._batch_options]
        lines = [f"It would be submitted with: {one_line(shlex.join(words))}"]
        if plan.tasks:
            lines.append(
                f"It is a sweep of {count_of(len(TaskNumbers.parse(plan.tasks)), 'task')}."
            )
        if failed := self._dependencies.failed:
            return [*lines, f"It would be cancelled at once, since job {failed} did not succeed."]
        script = self._batch_script(root() / "jobs")
        commands = Commands({**self._commands.environment, "SLURM_TIME_FORMAT": "%s"})
        with explained(self._finder):
            said = commands.call(*words, "--test-only", input=script).stderr
        if match := re.search(r"to start at ([0-9]+) .*? on nodes (\S+) in partition (\S+)", said):
            wait = int(match[1]) - time.time()
            when = f"in {show_duration(wait)}" if wait > 1 else "at once"
            where = f"on {match[2]} in partition {match[3]}"
            lines.append(
                f"Slurm would start it {when}, {where}."
                if wait < NO_ESTIMATE
                else "It would wait. Slurm has no estimate of its start."
            )
        if match := re.search(r"Preempts: *(\S+)", said):
            lines.append(f"It would preempt: {match[1]}.")
        return lines

    def submit(self) -> str:
        """Return the new job's id."""
        record = self._create_record()
        try:
            job_id = self._sbatch(record)
        except BaseException as error:
            job_id = self._find_or_withdraw(record, error)
        # The job exists, and whoever saw an error from here on would submit it again.
        try:
            record.claim(job_id)
            for found in self._dependencies.needed:
                if found.record:
                    found.record.add_note(DEPENDENTS, job_id)
            if failed := self._dependencies.failed:
                record.add_note(FAILED_DEPENDENCY, failed)
                self._commands.run("scancel", job_id)
            if self._plan.spec.on_exit:
                self._submit_hook(record, job_id)
        except (OSError, SlurmError) as error:
            self._remark(
                f"warning: job {job_id} is submitted, but what follows that failed: {error}"
            )
        with contextlib.suppress(OSError, SlurmError):
            self._remove_old_records()
        return job_id

    def run_in_terminal(self) -> NoReturn:
        if failed := self._dependencies.failed:
            raise UserError(f"it was to run after job {failed}, which did not succeed.", 130)
        words = ["srun", "--pty", "--ntasks=1", *self._options, *self._dependencies.options]
        words += _program(_RUNNER, self._create_record().path)
        try:
            os.execvpe("srun", words, self._commands.environment)
        except FileNotFoundError:
            raise missing_command("srun") from None

    @functools.cached_property
    def _batch_options(self) -> list[str]:
        words = [*self._options, *options.batch_options(self._plan)]
        if self._dependencies.failed:
            return [*words, "--hold"]  # It is cancelled as soon as it has an id.
        if self._dependencies.options:
            return [*words, *self._dependencies.options, "--kill-on-invalid-dep=yes"]
        return words

    def _batch_script(self, folder: Path) -> str:
        lines = ["#!/bin/sh"]
        if self._script:
            lines += options.directive_lines(self._script, self._plan.spec)
        lines.append("set -e")  # Directives end here, whatever the paths below hold.
        if not self._script:
            errors = shlex.quote(f"{folder}/errors-")
            lines.append(f'exec 2>>{errors}"$SLURM_ARRAY_TASK_ID-${{SLURM_RESTART_COUNT:-0}}"')
        return "\n".join([*lines, f"exec {shlex.join(_program(_RUNNER, folder))}\n"])

    def _create_record(self) -> Record:
        self._batch_script(root())  # A script that is refused leaves no record.
        try:
            record = Record.create(self._plan)
            record.batch_script.write_bytes(os.fsencode(self._batch_script(record.path)))
        except OSError as error:
            raise UserError(
                f"cannot store the job in {root()}: {error.strerror}. XDG_STATE_HOME says where "
                "it goes, which must be a folder that the nodes share.",
                os.EX_IOERR,
            ) from None
        return record

    def _sbatch(self, record: Record) -> str:
        words = ["sbatch", "--parsable", *self._batch_options, str(record.batch_script)]
        with explained(self._finder):
            done = self._commands.call(*words, folder=self._plan.spec.folder)
        for line in done.stderr.splitlines():
            self._remark(one_line(line))
        if not (ids := re.findall(r"(?m)^([0-9]+)(?:;.*)?$", done.stdout)):
            raise UnreachableError("sbatch printed no job's id.", TRY_AGAIN)
        return str(ids[-1])

    def _find_or_withdraw(self, record: Record, error: BaseException) -> str:
        """Return the id of a job that Slurm has taken though sbatch failed, or raise the error."""
        owner = WITHDRAWN
        if isinstance(error, UnreachableError):
            with contextlib.suppress(SlurmError):
                owner = next(self._jobs_of(record), WITHDRAWN)
        owner = record.claim(owner)
        if owner != WITHDRAWN and isinstance(error, SlurmError):
            return owner
        if owner != WITHDRAWN:
            self._remark(f"job {owner} was submitted")
            raise error
        record.remove()  # A job that Slurm starts after all finds nothing to run.
        if isinstance(error, UnreachableError):
            message = f"{error} The submission is withdrawn: its command will not run."
            raise UnreachableError(message, error.exit_code, said=error.said) from None
        raise error

    def _jobs_of(self, record: Record) -> Iterator[str]:
        for job in self._finder.cluster.jobs(user=self._finder.user):
            if job.command == str(record.batch_script):
                yield job.array_id or job.raw_id

    def _submit_hook(self, record: Record, job_id: str) -> None:
        """A hook is a job of its own, so that it runs even if its job never does."""
        script = record.path / HOOK_SCRIPT
        command = shlex.join([*_program(_HOOK, record.path), job_id])
        script.write_bytes(os.fsencode(f"#!/bin/sh\nexec {command}\n"))
        words = [f"--job-name=on-exit-{job_id}", f"--dependency=afterany:{job_id}", "--export=ALL"]
        words += [f"--time={_HOOK_MINUTES}", "--no-requeue", f"--chdir={record.path}"]
        log = f"{record.path}/on-exit.log".replace("%", "%%")
        words += [f"--output={log}", *options.account_options(self._plan.spec)]
        self._commands.run("sbatch", *words, str(script))

    def _remove_old_records(self) -> None:
        """A record holds an environment, which may have secrets. Checkpoints are never removed."""
        if old := list(old_records(self._plan.cluster)):
            jobs = self._finder.cluster.jobs(user=self._finder.user)
            in_use = {Path(job.command).parent.name for job in jobs}
            for record in old:
                if record.name not in in_use:
                    record.remove()


def _program(module: str, folder: Path) -> list[str]:
    return [sys.executable, "-P", "-m", module, str(folder)]


def _with_array_of(script: Script, spec: JobSpec) -> JobSpec:
    """The tasks must be known, to report them and to run some of them again."""
    stated = [directive for directive in script.directives if directive.option == "array"]
    if spec.array or spec.each or not stated:
        return spec
    try:
        numbers, cap = notations.array(stated[-1].value or "")
    except ValueError as error:
        raise error_at(script.path, stated[-1].line, f"{stated[-1]}: {error}.") from None
    return spec._replace(array=numbers, at_once=spec.at_once or cap)
