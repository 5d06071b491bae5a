"""This module makes jobs from squeue's rows: those that wait, run, or have only just ended."""

from collections.abc import Sequence
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from giveway._slurm import cells
from giveway._slurm.gres import gpu_counts
from giveway._slurm.hostlist import expand_hostlist
from giveway._slurm.tres import Tres, parse_amounts, tres_from_amounts

JOB_FIELDS = {
    "JobArrayID": "JOBID",
    "JobID": "",
    "UserName": "USER",
    "UserID": "UID",
    "Account": "ACCOUNT",
    "Partition": "PARTITION",
    "QOS": "QOS",
    "State": "STATE",
    "Reason": "REASON",
    "PriorityLong": "PRIORITY",
    "SubmitTime": "SUBMIT_TIME",
    "EligibleTime": "ELIGIBLE_TIME",
    "StartTime": "START_TIME",
    "EndTime": "END_TIME",
    "PreemptTime": "PREEMPT_TIME",
    "TimeLimit": "TIME_LIMIT",
    "NodeList": "NODELIST",
    "BatchFlag": "BATCH_FLAG",
    "Requeue": "REQUEUE",
    "RestartCnt": "RESTART_COUNT",
    "exit_code": "EXIT_CODE",
    "Dependency": "DEPENDENCY",
    "Reservation": "RESERVATION",
    "Name": "NAME",
    "Comment": "COMMENT",
    "WorkDir": "WORK_DIR",
    "STDOUT": "STDOUT",
    "Command": "COMMAND",
    "tres-alloc": "TRES_ALLOC",
    "tres-per-job": "TRES_PER_JOB",
    "tres-per-node": "TRES_PER_NODE",
    "tres-per-task": "TRES_PER_TASK",
    "NumTasks": "TASKS",
}
"""These are squeue's fields, in the order that `job_from` takes them, each with its header."""

_ENDED = frozenset(
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"]
) | {"PREEMPTED", "REVOKED", "TIMEOUT"}
_WAITING = frozenset(
    ["PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"]
) | {"EXPEDITING"}
_SHORT_OF_ROOM = ("Resources", "Priority", "Nodes required for job are", "Nodes_required_for")


class Job(NamedTuple):
    """This is a job as the controller has it now. Times are seconds since 1970."""

    id: str
    """As users write it: `7`, `7_2` in an array, `7_[3-9%2]` for its pending part, or `7+1`."""
    raw_id: str
    """The number that the job sees as SLURM_JOB_ID."""
    user: str
    uid: int
    account: str
    partition: str
    """A job that waits may have several, with commas between them."""
    qos: str
    state: str
    reason: str
    priority: int
    submit: float | None
    """Slurm sets this again when it requeues the job."""
    eligible: float | None
    start: float | None
    """While the job waits, this is Slurm's estimate."""
    end: float | None
    """Until the job has ended, this is when its time runs out."""
    preempt_time: float | None
    time_limit: float | None
    tres: Tres
    """What it was allocated, or else what it asks for. In an array, this is for each task."""
    nodelist: str
    is_batch: bool
    may_requeue: bool
    restarts: int
    exit_code: int
    signal: int
    dependency: str
    reservation: str
    name: str
    comment: str
    work_dir: str
    stdout: str
    """The file of its output, in which patterns such as `%j` are not filled in. It may be ""."""
    command: str

    @property
    def nodes(self) -> list[str]:
        return expand_hostlist(self.nodelist)

    @property
    def tasks(self) -> int:
        """Return how many jobs this stands for, which is one unless it is part of an array."""
        return sum(map(len, cells.task_ranges(self.id))) or 1

    @property
    def array_id(self) -> str | None:
        array_id, is_array, _ = self.id.partition("_")
        return array_id if is_array else None

    @property
    def task_id(self) -> int | None:
        task = self.id.partition("_")[2]
        return int(task) if task.isdecimal() else None

    @property
    def is_pending(self) -> bool:
        return self.state in _WAITING

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED

    @property
    def is_running(self) -> bool:
        """Return whether it holds its GPUs, as it does while it is suspended or being ended."""
        return not (self.is_pending or self.has_ended)

    @property
    def waits_for_room(self) -> bool:
        """Return whether free GPUs could start it. They would not end a hold, or lift a limit."""
        return self.reason.startswith(_SHORT_OF_ROOM)

    @property
    def is_held(self) -> bool:
        return self.is_pending and self.priority == 0


def job_from(row: Sequence[str]) -> Job:
    """Raises ValueError."""
    (
        job_id, raw_id, user, uid, account, partition, qos, state, reason, priority,
        submit, eligible, start, end, preempt_time, time_limit, nodelist,
        is_batch, may_requeue, restarts, exit_status, dependency, reservation,
        name, comment, work_dir, stdout, command, *resources,
    ) = row  # fmt: skip
    exit_code, signal = cells.exit_code_and_signal(exit_status)
    return Job(
        id=job_id,
        raw_id=raw_id or job_id,
        user=intern(user),
        uid=cells.number(uid),
        account=intern(cells.text(account)),
        partition=intern(partition),
        qos=intern(cells.text(qos)),
        state=intern(state),
        reason=intern(cells.word(reason)),
        priority=cells.number(priority),
        submit=cells.timestamp(submit),
        eligible=cells.timestamp(eligible),
        # A job that was cancelled while it waited has a start, though it never had a node.
        start=None if state in _ENDED and not nodelist else cells.timestamp(start),
        end=cells.timestamp(end),
        preempt_time=cells.timestamp(preempt_time),
        time_limit=cells.duration(time_limit),
        tres=_tres_of(*resources),
        nodelist=cells.word(nodelist),
        is_batch=cells.number(is_batch) > 0,
        may_requeue=cells.number(may_requeue) > 0,
        restarts=cells.number(restarts),
        exit_code=exit_code,
        signal=signal,
        dependency=cells.word(dependency),
        reservation=cells.text(reservation),
        name=name,
        comment=cells.text(comment),
        work_dir=work_dir,
        stdout=cells.word(stdout),
        command=cells.word(command),
    )


@lru_cache(maxsize=10_000)
def _tres_of(total: str, per_job: str, per_node: str, per_task: str, tasks: str) -> Tres:
    """The total has GPUs only if the cluster accounts for them. Otherwise the request tells."""
    amounts = parse_amounts(cells.word(total))
    accounted = tres_from_amounts(amounts)
    if accounted.models:
        return accounted
    requests = [(per_job, 1), (per_node, accounted.nodes), (per_task, cells.number(tasks))]
    for request, times in requests:
        if counts := gpu_counts(request):
            gpus = accounted.gpus or sum(counts.values()) * max(1, times)
            return accounted._replace(gpus=gpus, models=() if "" in counts else (*sorted(counts),))
    return accounted
