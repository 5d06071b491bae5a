"""This module gathers what is known of a Slurm cluster, from saved files or from its commands."""

import os
import pwd
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.quoting import with_full_stop
from giveway._slurm.cluster import Cluster
from giveway._slurm.commands import RefusedError, SlurmError
from giveway._slurm.config import Config
from giveway._slurm.nodes import Node
from giveway._slurm.placements import GpuIndexes
from giveway._sources.files.documents import has_key
from giveway._sources.files.text_file import TextFile
from giveway._sources.slurm.allocations import SACCT_COMMAND
from giveway._sources.slurm.documents import first_list, is_slurm_document
from giveway._sources.slurm.jobs import is_sacct
from giveway._sources.slurm.nodes import ListedNodes, is_slurm_nodes, read_listed_nodes
from giveway._sources.slurm.queue import Queue, is_squeue, read_queue
from giveway._sources.slurm.runs import Accounts, accounts_of, period_of, read_runs

_HOW_TO_SAVE = f"Save it with: {SACCT_COMMAND}"


@dataclass
class SlurmState:
    """This is what squeue, sinfo and sacct say. A part that was not read is None."""

    name: str = ""
    """The cluster's name, if it was read live."""
    at: float = 0
    queue: Queue | None = None
    nodes: ListedNodes | None = None
    accounts: Accounts | None = None
    indexes: dict[str, GpuIndexes] = field(default_factory=dict)
    """The GPUs of running jobs, by raw id, where they are known."""
    hidden_jobs: str | None = None
    """Why the queue may lack some jobs, in whole sentences."""
    why_no_accounts: str | None = None
    _written_at: float = 0

    @property
    def is_empty(self) -> bool:
        return not (self.queue or self.nodes or self.accounts)

    @property
    def first_start(self) -> float:
        runs = self.accounts.runs if self.accounts else []
        return min((period_of(run)[0] for run in runs), default=self.at)

    def read(self, file: TextFile) -> bool:
        """Add a saved file, whose content tells which part it is. Return whether it is any."""
        command = _command_of(file)
        if command is None:
            return False
        if {"squeue": self.queue, "sinfo": self.nodes, "sacct": self.accounts}[command]:
            file.fail(f"another of the files is from {command} too. Give only one of them.")
        if command == "squeue":
            self.queue = read_queue(file)
        elif command == "sinfo":
            self.nodes = read_listed_nodes(file)
        else:
            self.accounts = read_runs(file)
        self._written_at = max(self._written_at, file.written_at)
        self.at = self._saved_at()
        return True

    def _saved_at(self) -> float:
        """A copy of a file is newer than what is in it, so the jobs that were running decide."""
        runs = self.accounts.runs if self.accounts else []
        latest = max((period_of(run)[1] for run in runs), default=0)
        return latest if any(run.end is None for run in runs) else max(latest, self._written_at)


def _command_of(file: TextFile) -> str | None:
    if has_key(file, ["apiVersion"]):
        return None
    if is_slurm_document(file) and first_list(file) != "jobs":
        return "sinfo" if first_list(file) else None
    if is_squeue(file):
        return "squeue"
    # scontrol lists an AllocTRES too.
    if is_slurm_document(file) or (is_sacct(file) and "CfgTRES=" not in file.head):
        return "sacct"
    return "sinfo" if is_slurm_nodes(file) else None


def saved_accounts(names: Sequence[str]) -> SlurmState:
    """Read saved files, of which one must be sacct's."""
    state = SlurmState()
    for name in names:
        with TextFile(name) as file:
            if not state.read(file):
                file.fail(f"this is not sacct's output, with its header. {_HOW_TO_SAVE}")
    if not state.accounts:
        raise UserError(f"none of the files is from sacct. {_HOW_TO_SAVE}")
    return state


def live_accounts(since: float, until: float) -> SlurmState:
    """Read this machine's cluster's accounts, and its nodes for the models of their GPUs."""
    cluster = Cluster()
    config = cluster.config()
    accounts = _ask_sacct(cluster, config, since, until)
    nodes = ListedNodes(_visible_nodes(cluster, config) or [])
    return SlurmState(config.cluster_name, time.time(), nodes=nodes, accounts=accounts)


def read_live(cluster: Cluster, window: float, *, with_indexes: bool) -> SlurmState:
    """Read a cluster as it is now, and its accounts over the last `window` seconds if it can."""
    config = cluster.config()
    nodes = _visible_nodes(cluster, config)
    if nodes is None:
        raise RefusedError(
            "PrivateData in slurm.conf hides the nodes from you. Run this as root or an operator.",
            NOT_ALLOWED,
        )
    jobs = cluster.jobs()
    state = SlurmState(config.cluster_name, time.time(), Queue(jobs, []), ListedNodes(nodes))
    if "jobs" in config.words("PrivateData") and _may_be_only_own({job.user for job in jobs}):
        state.hidden_jobs = (
            "PrivateData=jobs in slurm.conf hides other users' jobs from you. Run this as root or "
            "an operator."
        )
    if with_indexes:
        state.indexes = cluster.gpu_indexes(
            [job.raw_id for job in jobs if job.is_running and job.tres.gpus]
        )
    try:
        state.accounts = _ask_sacct(cluster, config, state.at - window)
    except SlurmError as error:
        state.why_no_accounts = with_full_stop(str(error))
    return state


def _visible_nodes(cluster: Cluster, config: Config) -> list[Node] | None:
    """Return None if PrivateData hides them, whether sinfo is then refused or lists none."""
    if config.words("PrivateData").isdisjoint(["nodes", "partitions"]):
        return cluster.nodes()
    try:
        return cluster.nodes() or None
    except RefusedError:
        return None


def _ask_sacct(
    cluster: Cluster, config: Config, since: float, until: float | None = None
) -> Accounts:
    """Raises SlurmError, or NoAccountingError if the cluster has no history of its GPUs."""
    config.require_gpu_accounting()
    records = cluster.runs(since, until)
    accounts = accounts_of(records)
    # Under PrivateData, sacct leaves jobs out in silence.
    is_suspect = _may_be_only_own({run.user for run in records})
    if is_suspect and "jobs" in cluster.config_of_slurmdbd().words("PrivateData"):
        gap = (
            "PrivateData=jobs in slurmdbd.conf hides other users' past jobs from you. Run this as "
            "root or an operator."
        )
        return accounts._replace(gaps=(gap,))
    return accounts


def _may_be_only_own(users: set[str]) -> bool:
    """Return whether these could be all that a user without privileges is shown."""
    if not os.geteuid():
        return False
    try:
        return users <= {pwd.getpwuid(os.geteuid()).pw_name}
    except KeyError:
        return len(users) <= 1
