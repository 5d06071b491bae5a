"""This module makes runs from sacct's rows."""

from collections.abc import Sequence
from sys import intern
from typing import NamedTuple

from giveway._slurm import cells
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.tres import Tres, parse_tres

RUN_FIELDS = (
    "JobID", "JobIDRaw", "User", "Account", "Partition", "QOS", "State",
    "Submit", "Eligible", "Start", "End", "ElapsedRaw", "Timelimit",
    "AllocTRES", "ReqTRES", "NodeList", "ExitCode", "JobName", "Comment", "WorkDir",
)  # fmt: skip
"""These are sacct's fields, in the order that `run_from` takes them."""


class Run(NamedTuple):
    """A run is one record of the accounts. A job that was requeued has several."""

    id: str
    raw_id: str
    user: str
    account: str
    partition: str
    qos: str
    state: str
    submit: float | None
    eligible: float | None
    start: float | None
    """None if it has not started, or never did."""
    end: float | None
    """None if it has not ended."""
    elapsed: float
    time_limit: float | None
    tres: Tres
    """What it was allocated, or else what it asked for."""
    nodelist: str
    exit_code: int
    signal: int
    name: str
    comment: str
    """Slurm keeps this only with AccountingStoreFlags=job_comment."""
    work_dir: str
    is_cancelled_by_user: bool = False
    """Slurm itself cancels a job whose dependency has failed."""

    @property
    def nodes(self) -> list[str]:
        return expand_hostlist(self.nodelist)


def run_from(row: Sequence[str]) -> Run:
    """Raises ValueError."""
    (
        job_id, raw_id, user, account, partition, qos, state,
        submit, eligible, started, ended, elapsed, time_limit,
        allocated, requested, nodelist, exit_status, name, comment, work_dir,
    ) = row  # fmt: skip
    # A job that was cancelled while it waited may have a start, though it never had a node.
    start = None if nodelist == "None assigned" else cells.timestamp(started)
    end = cells.timestamp(ended)
    exit_code, signal = cells.exit_code_and_signal(exit_status)
    return Run(
        id=job_id,
        raw_id=raw_id or job_id,
        user=intern(user),
        account=intern(account),
        partition=intern(partition),
        qos=intern(qos),
        state=intern(state.partition(" ")[0]),
        submit=cells.timestamp(submit),
        eligible=cells.timestamp(eligible),
        start=start,
        end=end,
        elapsed=end - start if end and start and not elapsed else cells.number(elapsed),
        time_limit=cells.duration(time_limit),
        tres=parse_tres(allocated or requested),
        nodelist=cells.word(nodelist),
        exit_code=exit_code,
        signal=signal,
        name=name,
        comment=comment,
        work_dir=work_dir,
        is_cancelled_by_user=state.startswith("CANCELLED by"),
    )
