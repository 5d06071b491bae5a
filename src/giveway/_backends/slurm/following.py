"""This module follows a job to its end, and reads its output from the files of its nodes."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from giveway._backends.protocol import AttemptOutput, Remark
from giveway._backends.slurm.finding import Finder, Found, has_runner
from giveway._backends.slurm.ids import Target
from giveway._backends.slurm.records import OUTPUT_FILES, Attempt, revalidate
from giveway._backends.slurm.reports import status_of
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.frames import STDERR, STDOUT
from giveway._protocol.output_log import OutputReader
from giveway._protocol.status import JobStatus
from giveway._slurm.commands import UnreachableError

_LOOK_EVERY = 0.2
"""This is how often a job's files are read. The Finder decides when Slurm is asked."""
_TASKS_READ_IN_A_SECOND = 50
_LONGEST_SLEEP = 30.0
_PAUSE_WHILE_AWAY = 10.0
_NO_TASK = 2**32 - 2


class Watcher:
    """A Watcher follows jobs, and waits out a controller that does not answer."""

    def __init__(self, finder: Finder, remark: Remark) -> None:
        self._finder = finder
        self._remark = remark
        self._retry_at = 0.0

    def watch(self, target: Target, known: JobStatus | None) -> Iterator[JobStatus]:
        job = known or status_of(self._finder.find(target))
        yield job
        while job["ended_at"] is None:
            job = self._look(target) or job
            yield job
            if job["ended_at"] is None:
                # A look at a sweep reads the files of every task that has run.
                tasks = job["attempts"] if job["tasks"] else 0
                time.sleep(min(_LOOK_EVERY + tasks / _TASKS_READ_IN_A_SECOND, _LONGEST_SLEEP))

    def _look(self, target: Target) -> JobStatus | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            job = status_of(self._finder.find(target))
        except UnreachableError as error:
            if not self._retry_at:
                self._remark(f"waiting for Slurm to answer again: {error}")
            self._retry_at = time.monotonic() + _PAUSE_WHILE_AWAY
            return None
        self._retry_at = 0
        return job


class Outputs:
    """This opens the output of jobs, whether or not Giveway has submitted them."""

    def __init__(self, finder: Finder, remark: Remark) -> None:
        self._finder = finder
        self._remark = remark
        self._read_up_to: dict[str, dict[int, int]] = {}

    def open(self, target: Target, number: int) -> AttemptOutput:
        found = self._finder.find(target)
        record, task = found.record, found.parts[0].task
        if record and record.plan.is_supervised:
            attempt, errors = record.attempt(task, number), record.errors(task, number)
            return _SupervisedOutput(attempt, record.plan.nodes, errors, self._remark)
        read_up_to = self._read_up_to.setdefault(target.id, {})
        return _SlurmsOutput(self._finder, target, number, read_up_to)


class _SupervisedOutput:
    """This reads the log of each of an attempt's nodes, and the errors of its batch script."""

    def __init__(self, attempt: Attempt, nodes: int, errors: Path, remark: Remark) -> None:
        def on_gap(count: int) -> None:
            remark(f"{count:,} bytes of earlier output were dropped, to keep the log's size down")

        self._files = [attempt.files_of(node) for node in range(nodes)]
        self._readers = [OutputReader(files, on_gap) for files in self._files]
        self._folders = [*attempt.path.parents[1::-1], attempt.path]
        self._folders += (Path(files.folder) for files in self._files)
        self._errors = errors
        self._errors_read = 0

    def was_removed(self) -> bool:
        return self._readers[0].was_removed() and not self._errors.exists()

    def read(self) -> Iterator[tuple[int, bytes]]:
        for folder in self._folders:
            revalidate(folder)
        for reader in self._readers:
            yield from reader.read()
        for data in _chunks(self._errors, self._errors_read):
            self._errors_read += len(data)
            yield STDERR, data


class _SlurmsOutput:
    """This reads the file that Slurm writes. All attempts share it, and nothing divides them.

    So an attempt has what was read of it while it was the latest, and the latest has the rest.
    """

    def __init__(
        self, finder: Finder, target: Target, attempt: int, read_up_to: dict[int, int]
    ) -> None:
        self._finder = finder
        self._target = target
        self._attempt = attempt
        self._read_up_to = read_up_to
        self._offset = max((end for each, end in read_up_to.items() if each < attempt), default=0)

    def was_removed(self) -> bool:
        return not os.path.exists(_file_of(self._finder.find(self._target)))

    def read(self) -> Iterator[tuple[int, bytes]]:
        found = self._finder.find(self._target)
        path = _file_of(found)
        with contextlib.suppress(OSError):
            if os.path.getsize(path) < self._offset:
                self._offset = 0  # Without --open-mode=append, each attempt empties it.
        is_latest = status_of(found)["attempts"] <= self._attempt
        end = None if is_latest else self._read_up_to.get(self._attempt, self._offset)
        for data in _chunks(Path(path), self._offset, end):
            self._offset += len(data)
            self._read_up_to[self._attempt] = self._offset
            yield STDOUT, data


def _file_of(found: Found) -> str:
    """Return the file of a job's standard output, with Slurm's patterns filled in."""
    job, task = found.parts[0].job, found.parts[0].task
    if found.record and (noted := found.record.notes(OUTPUT_FILES).get(str(task))):
        return noted
    if has_runner(job):
        raise UserError(
            f"only {job.user} can read the output of job {found.target.id}.", NOT_ALLOWED
        )
    if not job.is_batch and not job.has_ended:
        raise UserError(f"job {found.target.id} is no batch job, so its output goes to its srun.")
    default = "slurm-%j.out" if task is None else "slurm-%A_%a.out"
    pattern = os.path.join(job.work_dir.replace("%", "%%"), job.stdout or default)
    if "\\" in pattern:
        return pattern.replace("\\", "")
    numbers = dict.fromkeys("Jj", job.raw_id) | dict.fromkeys("nt", "0")
    numbers |= {"A": found.target.job, "a": str(_NO_TASK if task is None else task)}
    words = {"%": "%", "N": "".join(job.nodes[:1]), "s": "batch", "u": job.user, "x": job.name}

    def value_of(match: re.Match[str]) -> str:
        width, letter = match.groups()
        return numbers[letter].zfill(int(width or 0)) if letter in numbers else words[letter]

    path = re.sub("%([0-9]{0,2})([%AaJjNnstux])", value_of, pattern)
    if job.has_ended and job.start and not job.command and not os.path.exists(path):
        raise UserError(
            f"Slurm no longer knows the file of job {found.target.id}, and it is not {path}.",
            os.EX_NOINPUT,
        )
    return path


def _chunks(path: Path, start: int, end: int | None = None) -> Iterator[bytes]:
    try:
        if not path.is_file():  # To read a pipe or a device might never end.
            return
        with path.open("rb") as file:
            file.seek(start)
            while data := file.read(
                1 << 20 if end is None else max(min(end - file.tell(), 1 << 20), 0)
            ):
                yield data
    except FileNotFoundError:
        return
    except PermissionError:
        raise UserError(
            f"you may not read {path}, which has the job's output.", NOT_ALLOWED
        ) from None
