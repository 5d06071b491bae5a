"""This module reads what a job's pods print, from their kubelets by way of the API server.

Kubernetes keeps a pod's output only for as long as the pod, and does not tell its streams apart.
"""

import heapq
from collections.abc import Iterator

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.logs.pod_log import PodLog
from giveway._backends.kubernetes.watching import Watcher
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods
from giveway._backends.outcome_lines import mark_of, pattern_of

_STDOUT = 1
_LINES_AT_ONCE = 500


class Outputs:
    """This opens the output of one cluster's jobs."""

    def __init__(self, cluster: Cluster, watcher: Watcher) -> None:
        self.cluster = cluster
        self.watcher = watcher
        self.read_pods: set[str] = set()
        """The uids of the pods whose output has been read, so that their going loses nothing."""

    def open(self, job_id: str, attempt: int, *, with_outcome: bool) -> "PodsOutput":
        return PodsOutput(self, job_id, attempt, with_outcome=with_outcome)


class PodsOutput:
    """This reads one attempt. If that has several pods, each line begins with its pod's rank."""

    def __init__(self, outputs: Outputs, job_id: str, attempt: int, *, with_outcome: bool) -> None:
        self._outputs = outputs
        self._job_id = job_id
        self._attempt = attempt
        self._with_outcome = with_outcome
        self._logs: dict[str, PodLog] = {}
        self._texts: list[bytes] = []
        """These have yet to be passed on. `run` goes on reading after Ctrl-C has cut a read."""
        self._has_looked = False

    def was_removed(self) -> bool:
        members = self._work().attempts.get(self._attempt, ())
        unread = [member for member in members if member.uid not in self._outputs.read_pods]
        return len(unread) == len(members) and not any(
            PodLog(self._outputs.cluster, member, b"").exists() for member in unread
        )

    def read(self) -> Iterator[tuple[int, bytes]]:
        work = self._work()
        members = work.attempts.get(self._attempt, [])
        self._remark_on_losses(work, members)
        for member in members:
            if member.uid not in self._logs:
                self._logs[member.uid] = PodLog(self._outputs.cluster, member, _label(work, member))
        sources = [self._logs[member.uid].read(member) for member in members]
        mark = None if self._with_outcome else mark_of(work.main_container.get("command", ()))
        unwanted = pattern_of(mark) if mark else None
        for line in heapq.merge(*sources, key=lambda line: line.stamp):
            # This comes first, since a line is read again if Ctrl-C comes before the next is taken.
            if len(self._texts) >= _LINES_AT_ONCE:
                yield self._take_texts()
            if text := unwanted.sub(b"", line.text) if unwanted else line.text:
                self._texts.append(text)
        self._outputs.read_pods |= {uid for uid, log in self._logs.items() if log.was_read}
        if self._texts:
            yield self._take_texts()

    def _take_texts(self) -> tuple[int, bytes]:
        data = b"".join(self._texts)
        self._texts.clear()
        return _STDOUT, data

    def _work(self) -> WorkloadWithPods:
        watcher = self._outputs.watcher
        work = watcher.latest(self._job_id).works[0]
        if self._attempt > work.last_attempt and not self._has_looked:
            work = watcher.latest(self._job_id, afresh=True).works[0]
        self._has_looked = True
        return work

    def _remark_on_losses(self, work: WorkloadWithPods, members: list[MemberPod]) -> None:
        what = f"attempt {self._attempt} of job {self._job_id}"
        if not members:
            text = f"the output of {what} is gone: Kubernetes deletes it with a pod that is stopped"
            self._outputs.cluster.remark_once(text)
        elif all(each.is_over for each in members) and len(members) < work.pods_at_once:
            self._outputs.cluster.remark_once(
                f"{what} had {work.pods_at_once:,} pods. The output of all but {len(members):,} "
                "is gone: Kubernetes deletes it with a pod that is stopped"
            )


def _label(work: WorkloadWithPods, member: MemberPod) -> bytes:
    has_one_pod = work.spec.get("parallelism", 1) == 1 and work.spec.get("completions", 1) == 1
    if work.kind == "Pod" or (work.kind == "Job" and has_one_pod):
        return b""
    has_rank = work.kind == "Job" and member.rank is not None
    return f"[{member.rank if has_rank else member.pod.metadata.name}] ".encode()
