"""This module keeps what Slurm does not: a job's command and options, its output and its attempts.

Each job has a folder under its owner's home, which the nodes share. Only its owner can read it.

    job.json, giveway.sh        what was submitted, and the batch script that starts it
    id                          a link whose text is the job's id
    task-N/attempt-M/node-R/    the supervisor's files, as on one machine
"""

import contextlib
import functools
import os
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from giveway._backends.job_spec import JobSpec
from giveway._protocol.command.placeholders import fill, tells_tasks_apart, values_of_task
from giveway._protocol.errors import UserError
from giveway._protocol.run_files import RunFiles, read_json, write_json
from giveway._protocol.task_numbers import TaskNumbers, task_id

BATCH_SCRIPT = "giveway.sh"
HOOK_SCRIPT = "giveway-on-exit.sh"
WITHDRAWN = "withdrawn"
"""This takes the place of the id of a job whose submission had no answer."""
SUCCESSORS = "successors"
"""These notes name the jobs that took a job's place, each with the tasks that it took."""
OUTPUT_FILES = "output"
"""These notes name the file to which Slurm sent a batch script's output, for each task."""

KEPT_FOR = 30 * 86400
_CLEAN_UP_EVERY = 86400


class Plan(NamedTuple):
    """A Plan is how a job is to run. It is stored, so its fields' names must stay."""

    spec: JobSpec
    """Its folder and its environment are filled in."""
    user: str
    cluster: str
    tasks: str | None
    """The numbers of a sweep's tasks. When a sweep is run again, these may be only some."""
    nodes: int
    gpus_per_node: int | None
    """None leaves that to a batch script."""
    grace: float
    is_supervised: bool
    """If not, the command takes the place of the batch script, or has a terminal."""
    checkpoints: str
    """Where its checkpoint folders are, unless the spec names a place."""
    fingerprints: dict[str, int]
    script: str | None
    """The text of the script of --sbatch, as it was at the submission."""


class Attempt:
    """This is the folder of one attempt of a job, or of a task."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.number = int(path.name.removeprefix("attempt-"))
        self.requeue_request = path / "requeue"

    def files_of(self, node: int) -> RunFiles:
        return RunFiles(f"{self.path}/node-{node}")

    def read(self) -> dict[str, Any]:
        """Return what the job has noted of this attempt so far."""
        revalidate(self.path)
        return read_json(f"{self.path}/attempt.json") or {}

    def note(self, **facts: object) -> None:
        write_json(f"{self.path}/attempt.json", self.read() | facts)
        os.utime(self.path.parent.parent)  # Whoever follows the job then asks Slurm sooner.


class Record:
    """A Record is the folder of one submission."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.batch_script = path / BATCH_SCRIPT
        self.users_script = path / "script"

    @classmethod
    def create(cls, plan: Plan) -> Self:
        jobs = root() / "jobs"
        for folder in (root(), jobs):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        record = cls(Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-"), dir=jobs)))
        plan = plan._replace(checkpoints=plan.checkpoints or f"{root()}/checkpoints/{record.name}")
        write_json(f"{record.path}/job.json", plan._asdict() | {"spec": plan.spec._asdict()})
        if plan.script is not None:
            record.users_script.write_bytes(os.fsencode(plan.script))
        return record

    @classmethod
    def at(cls, path: Path) -> Self | None:
        return cls(path) if os.path.exists(path / "job.json") else None

    @classmethod
    def of_id(cls, cluster: str, job_id: str) -> Self | None:
        """Clusters may share a home folder, and each has its own ids."""
        return cls.at((root() / "ids" / cluster / job_id).resolve())

    @property
    def name(self) -> str:
        return self.path.name

    @functools.cached_property
    def plan(self) -> Plan:
        stored: dict[str, Any] = read_json(f"{self.path}/job.json") or {}
        try:
            spec = JobSpec(**_known(stored["spec"], JobSpec._fields))
            return Plan(**_known(stored, Plan._fields))._replace(spec=spec)
        except (KeyError, TypeError, AttributeError):
            raise UserError(
                f"{self.path}/job.json is missing or damaged. Remove its folder."
            ) from None

    @property
    def tasks(self) -> TaskNumbers | None:
        return None if self.plan.tasks is None else TaskNumbers.parse(self.plan.tasks)

    def claim(self, job_id: str) -> str:
        """Make this the record of a job, unless it is another's already. Return whose it is.

        The submitter and the job both do this. So a submission runs once at most, and one that is
        claimed as WITHDRAWN never does, even if Slurm took it after all.
        """
        with contextlib.suppress(FileExistsError):
            os.symlink(job_id, self.path / "id")
        owner = os.readlink(self.path / "id")
        link = self.path.parent.parent / "ids" / self.plan.cluster / owner
        if owner != WITHDRAWN and link.resolve() != self.path.resolve():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)  # A cluster that has lost its state uses ids again.
            with contextlib.suppress(FileExistsError):
                link.symlink_to(self.path)
        return owner

    def attempt(self, task: int | None, number: int) -> Attempt:
        return Attempt(self._task_folder(task) / f"attempt-{number}")

    def attempts(self, task: int | None) -> list[Attempt]:
        revalidate(self.path)
        attempts = map(Attempt, self._task_folder(task).glob("attempt-*"))
        return sorted(attempts, key=lambda attempt: attempt.number)

    def mark_started(self, task: int | None) -> None:
        self._task_folder(task).mkdir(exist_ok=True)

    def has_started(self, task: int | None) -> bool:
        return self._task_folder(task).exists()

    def started_tasks(self) -> TaskNumbers:
        names = (path.name.removeprefix("task-") for path in self.path.glob("task-*"))
        return TaskNumbers.of([int(name) for name in names if name.isdecimal()])

    def errors(self, task: int | None, attempt: int) -> Path:
        """Return the file to which the batch script sends its own errors, and srun's."""
        return self.path / f"errors-{'' if task is None else task}-{attempt - 1}"

    def add_note(self, kind: str, name: str, text: str = "") -> None:
        """Keep a fact, such as a job that runs after this one. Each has a file, to need no lock."""
        (self.path / kind).mkdir(exist_ok=True)
        write_json(f"{self.path}/{kind}/{name}.json", {"text": text})

    def notes(self, kind: str) -> dict[str, str]:
        paths = sorted((self.path / kind).glob("*.json"))
        return {path.stem: str((read_json(str(path)) or {}).get("text", "")) for path in paths}

    def values(self, task: int | None) -> dict[str, str]:
        """Return what --each gives a task."""
        return {} if task is None else values_of_task(self.plan.spec.each, task)

    def command(self, task: int | None) -> list[str]:
        values = {} if task is None else {"task": str(task), **self.values(task)}
        return [fill(word, values) for word in self.plan.spec.command]

    def path_of(self, pattern: str, job: str, task: int | None, attempt: int) -> str:
        """Return a path of the user's, with its placeholders filled."""
        spec = self.plan.spec
        values = {
            "id": job if task is None else task_id(job, task),
            "job": job,
            "task": "" if task is None else str(task),
            "name": name_of(spec),
            "user": self.plan.user,
            "attempt": str(attempt),
        }
        return os.path.join(spec.folder or "", fill(pattern, values | self.values(task)))

    def checkpoint_folder(self, job: str, task: int | None) -> str:
        pattern = self.plan.spec.checkpoint_dir
        folder = self.path_of(pattern, job, task, 0) if pattern else self.plan.checkpoints
        if task is None or tells_tasks_apart(pattern or "", list(self.values(task))):
            return folder
        return os.path.join(folder, str(task))

    def remove(self) -> None:
        with contextlib.suppress(OSError, UserError):
            link = root() / "ids" / self.plan.cluster / os.readlink(self.path / "id")
            if link.resolve() == self.path.resolve():
                link.unlink()
        with contextlib.suppress(OSError, UserError):
            is_own = Path(self.plan.checkpoints).name == self.name
            if is_own and not self.notes(SUCCESSORS):  # Or a resumed job shares the folders.
                for folder, _, _ in os.walk(self.plan.checkpoints, topdown=False):
                    os.rmdir(folder)  # This fails unless it is empty.
        shutil.rmtree(self.path, ignore_errors=True)

    def _task_folder(self, task: int | None) -> Path:
        return self.path / ("task" if task is None else f"task-{task}")


def root() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "giveway-slurm").absolute()


def name_of(spec: JobSpec) -> str:
    return spec.name or os.path.basename(spec.command[0])


def revalidate(folder: Path) -> None:
    """NFS remembers that a file was missing, until its folder is opened."""
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def old_records(cluster: str) -> Iterator[Record]:
    """Yield the records in which nothing has happened for a month, at most once a day."""
    stamp = root() / f"cleaned-{cluster}"
    if stamp.exists() and stamp.stat().st_mtime > time.time() - _CLEAN_UP_EVERY:
        return
    stamp.touch()
    for record in map(Record, (root() / "jobs").iterdir()):
        with contextlib.suppress(OSError, UserError):
            is_old = record.path.stat().st_mtime < time.time() - KEPT_FOR
            if is_old and record.plan.cluster == cluster:
                yield record


def _known(stored: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """A later version may have stored more, and share this home folder."""
    return {name: value for name, value in stored.items() if name in fields}
