"""This module asks a live cluster about its jobs, nodes and settings. It changes nothing."""

import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from giveway._slurm.commands import Commands, SlurmError, UnknownJobError, error_of
from giveway._slurm.config import Config
from giveway._slurm.jobs import JOB_FIELDS, Job, job_from
from giveway._slurm.nodes import NODE_FIELDS, Node, Partition, merged, node_from, partition_from
from giveway._slurm.placements import STEP_FIELDS, GpuIndexes, Step, gpu_indexes_in, step_from
from giveway._slurm.reservations import Reservation, reservation_from
from giveway._slurm.runs import RUN_FIELDS, Run, run_from

_MAX_SINGLE_QUESTIONS = 20
"""scontrol shows one job or all. For more jobs than this, all is the lighter question."""
_HISTORY_TIMEOUT = 600
_ENDED_STATES = "BF,CA,CD,DL,F,NF,OOM,PR,RQ,RS,TO"

T = TypeVar("T")
Row = TypeVar("Row")


class Cluster:
    """A Cluster reads a live Slurm. Each method gives a whole answer, or raises SlurmError."""

    commands: Commands

    def __init__(self, commands: Commands | None = None) -> None:
        self.commands = commands or Commands()
        # A job's name may hold any character, even a new line. So every cell ends in a mark that
        # nobody could have known when they chose the name.
        self._mark = f"|{os.urandom(5).hex()}|"

    def jobs(
        self, ids: Collection[str] = (), user: str | None = None, *, each_task: bool = False
    ) -> list[Job]:
        """Return the jobs that the controller knows. An id that it does not know is left out.

        Without `each_task`, an array's waiting tasks are one job, even if only some are held.
        """
        words = ["squeue", "--all", "--states=all", "--noconvert", *_filters(ids, user)]
        words += ["--array"] if each_task else []
        try:
            return self._table([*words, self._format(JOB_FIELDS)], JOB_FIELDS, job_from)
        except UnknownJobError:
            return []  # squeue complains only if it was asked for one job.

    def steps(self, ids: Collection[str] = ()) -> list[Step]:
        words = ["squeue", "--all", "--steps", *_filters(ids, None), self._format(STEP_FIELDS)]
        try:
            return self._table(words, STEP_FIELDS, step_from)
        except UnknownJobError:
            return []

    def runs(
        self,
        since: float,
        until: float | None = None,
        ids: Collection[str] = (),
        user: str | None = None,
    ) -> list[Run]:
        """Return the runs that were eligible or running at some time in a period."""
        return self._runs(since, until, [*([] if user else ["--allusers"]), *_filters(ids, user)])

    def ended_runs(self, since: float, until: float) -> list[Run]:
        """Return the runs that ended in a period. The jobs that wait or run cost nothing."""
        return self._runs(since, until, ["--allusers", f"--state={_ENDED_STATES}"])

    def _runs(self, since: float, until: float | None, filters: list[str]) -> list[Run]:
        words = ["sacct", "--allocations", "--duplicates", "--noconvert", "--parsable"]
        words += [f"--delimiter={self._mark}", f"--format={','.join(RUN_FIELDS)}"]
        words += [f"--starttime={_in_utc(since)}", f"--endtime={_in_utc(until)}"]
        return self._table([*words, *filters], RUN_FIELDS, run_from, _HISTORY_TIMEOUT)

    def gpu_indexes(self, raw_ids: Collection[str]) -> dict[str, GpuIndexes]:
        """Return the GPUs of running jobs. A job whose GPUs are in doubt is left out."""
        found = self._details() if len(raw_ids) > _MAX_SINGLE_QUESTIONS else {}
        missing = [raw_id for raw_id in raw_ids if raw_id not in found]
        for raw_id in missing[:_MAX_SINGLE_QUESTIONS]:
            if placement := self._details(raw_id).get(raw_id):
                found[raw_id] = placement
        # A job that has ended still lists its nodes, but no GPUs.
        asked = ((raw_id, found.get(raw_id, {})) for raw_id in raw_ids)
        return {raw_id: placement for raw_id, placement in asked if any(placement.values())}

    def nodes(self) -> list[Node]:
        """Return the nodes that are in a partition."""
        words = ["sinfo", "--all", "--Node", "--exact", "--noconvert", self._format(NODE_FIELDS)]
        return merged(self._table(words, NODE_FIELDS, node_from))

    def partitions(self) -> list[Partition]:
        shown = self.commands.run("scontrol", "--all", "--oneliner", "show", "partition")
        lines = (line for line in shown.splitlines() if line.startswith("PartitionName="))
        return _parsed("scontrol", partition_from, lines)

    def reservations(self) -> list[Reservation]:
        shown = self.commands.run("scontrol", "--oneliner", "show", "reservation")
        lines = (line for line in shown.splitlines() if line.startswith("ReservationName="))
        return _parsed("scontrol", reservation_from, lines)

    def config(self) -> Config:
        return Config(self.commands.run("scontrol", "show", "config"))

    def config_of_slurmdbd(self) -> Config:
        """It has a PrivateData of its own, which bears on sacct and sreport."""
        shown = self.commands.run("sacctmgr", "show", "config")
        return Config(shown.rpartition("SlurmDBD configuration")[2])  # slurm.conf's come first.

    def accounting_rows(self, *words: str) -> list[list[str]]:
        """Return the cells of what `sacctmgr show` lists."""
        shown = self.commands.run("sacctmgr", "--noheader", "--parsable2", "show", *words)
        return [line.split("|") for line in shown.splitlines()]

    def _details(self, *raw_id: str) -> dict[str, GpuIndexes]:
        try:
            shown = self.commands.run("scontrol", "--all", "--details", "show", "job", *raw_id)
        except UnknownJobError:
            return {}
        return gpu_indexes_in(shown)

    def _format(self, fields: Iterable[str]) -> str:
        """A width of 0 keeps a cell whole, and what follows the width is printed after it."""
        return "--Format=" + ",".join(f"{field}:0{self._mark}" for field in fields)

    def _table(
        self,
        words: Sequence[str],
        fields: Collection[str],
        make: Callable[[Sequence[str]], T],
        timeout: float | None = None,
    ) -> list[T]:
        program = words[0]
        done = self.commands.call(*words, "--noheader", timeout=timeout)
        # sacct can fail to reach its database and still exit with 0, which would look like no jobs.
        if not done.stdout and "error:" in done.stderr:
            raise error_of(program, done.stderr.strip())
        return _parsed(program, make, self._rows(done.stdout, len(fields)))

    def _rows(self, table: str, width: int) -> Iterator[list[str]]:
        """Yield each row's cells. They are counted, since a cell may start with a new line."""
        *pieces, rest = table.split(f"{self._mark}\n")
        row: list[str] = []
        for piece in pieces:
            more = piece.split(self._mark)
            if row:
                more[0] = f"\n{more[0]}"
            row += more
            if len(row) == width:
                yield row
                row = []
        if row or rest.strip():
            raise ValueError("its table is cut short, or lacks a column.")


def _parsed(program: str, make: Callable[[Row], T], rows: Iterable[Row]) -> list[T]:
    try:
        return list(map(make, rows))
    except ValueError as error:
        raise SlurmError(f"what {program} printed cannot be read: {error}") from None


def _filters(ids: Collection[str], user: str | None) -> list[str]:
    by_id = [f"--jobs={','.join(ids)}"] if ids else []
    return [*by_id, f"--user={user}"] if user else by_id


def _in_utc(moment: float | None) -> str:
    if moment is None:
        return "now"
    # sacct takes the first second of 1970 for no time at all.
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(max(moment, 86400)))
