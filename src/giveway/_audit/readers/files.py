"""This module reads saved files, and tells Kubernetes, Slurm and telemetry apart by content."""

from typing import Any

from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._sources.files.documents import dig, is_json, items_of
from giveway._sources.files.kubectl import heartbeats_in, times_in
from giveway._sources.files.text_file import TextFile
from giveway._sources.files.whole_lists import WholeLists
from giveway._sources.slurm.state import SlurmState
from giveway._sources.telemetry import snapshots
from giveway._sources.telemetry.snapshots import Sample

SAVE_COMMAND = "kubectl get nodes,pods -A -o json"
_HOW_TO_SAVE = f"Save it with: {SAVE_COMMAND}"
_OR_SLURM = ". From Slurm, give the tables of sacct, squeue and sinfo with their headers."
_HEARTBEAT_INTERVAL = 300
"""By default, a kubelet writes its node's status at least once in so many seconds."""


class SavedFiles:
    """This collects the objects and the samples in the files that have been read."""

    def __init__(self) -> None:
        self.objects = ClusterObjects()
        self.lists = WholeLists(_HOW_TO_SAVE)
        self.slurm = SlurmState()
        self.samples: list[Sample] = []
        self.has_cluster = False
        """Whether any file has a Kubernetes object or list, even an empty list."""
        self.has_telemetry = False
        """Whether any file is a scrape or an answer from Prometheus, even an empty one."""
        self._written_at = 0.0
        self._latest_heartbeat = 0.0
        self._latest_time = 0.0

    @property
    def saved_at(self) -> float:
        """When the cluster was saved. A copy of a file is newer than that, so its nodes decide."""
        next_heartbeat = self._latest_heartbeat + _HEARTBEAT_INTERVAL
        if self._latest_heartbeat and self._latest_time <= next_heartbeat:
            return min(self._written_at, next_heartbeat)
        return self._written_at

    def read(self, name: str) -> None:
        with TextFile(name) as file:
            self._written_at = max(self._written_at, file.written_at)
            self._parse(file)

    def read_bytes(self, content: bytes, source: str) -> None:
        with TextFile(source, content) as file:
            self._parse(file)

    def _parse(self, file: TextFile) -> None:
        if not file.head:
            file.fail(f"it is empty. {_HOW_TO_SAVE}")
        if not is_json(file) and snapshots.is_scrape(file.head) and "apiVersion" not in file.head:
            text = file.whole(snapshots.MAX_SCRAPE_MIB, "Save each node's scrape by itself.")
            self.samples += snapshots.samples_of_scrape(text.strip(), file.name)
            self.has_telemetry = True
            return
        if self.slurm.read(file):
            return
        for _, document in self.lists.read(file):
            if isinstance(document, dict) and "items" in document:
                self.has_cluster = True
            for item in items_of(document):
                self._add(item, file)

    def _add(self, item: Any, file: TextFile) -> None:
        if dig(item, "kind"):
            self.objects.add(item, file.name)
            self._latest_heartbeat = max([self._latest_heartbeat, *heartbeats_in(item)])
            self._latest_time = max([self._latest_time, *times_in(item)])
            self.has_cluster = True
        elif dig(item, "status") and "data" in item:
            self.samples += snapshots.samples_of_answer(item["data"], file.name)
            self.has_telemetry = True
        else:
            file.fail(
                f"it holds neither Kubernetes objects nor DCGM metrics. {_HOW_TO_SAVE}{_OR_SLURM}"
            )
