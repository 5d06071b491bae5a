"""This module reads saved files, and tells Kubernetes objects from telemetry by their content."""

from typing import Any

from giveway._audit.readers.cluster_objects import ClusterObjects
from giveway._sources.files.documents import dig, is_json, items_of, read_documents
from giveway._sources.files.text_file import TextFile
from giveway._sources.telemetry import snapshots
from giveway._sources.telemetry.snapshots import Sample

SAVE_COMMAND = "kubectl get nodes,pods -A -o json"
_HOW_TO_SAVE = f"Save it with: {SAVE_COMMAND}"


class SavedFiles:
    """This collects the objects and the samples in the files that have been read."""

    def __init__(self) -> None:
        self.objects = ClusterObjects()
        self.samples: list[Sample] = []
        self.has_cluster = False
        """Whether any file has a Kubernetes object or list, even an empty list."""
        self.has_telemetry = False
        """Whether any file is a scrape or an answer from Prometheus, even an empty one."""
        self.written_at = 0.0
        """When the newest of the files was written."""

    def read(self, name: str) -> None:
        with TextFile(name) as file:
            self.written_at = max(self.written_at, file.written_at)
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
        for _, document in read_documents(file, _HOW_TO_SAVE):
            if isinstance(document, dict) and "items" in document:
                self.has_cluster = True
            for item in items_of(document):
                self._add(item, file)

    def _add(self, item: Any, file: TextFile) -> None:
        if dig(item, "kind"):
            self.objects.add(item, file.name)
            self.has_cluster = True
        elif dig(item, "status") and "data" in item:
            self.samples += snapshots.samples_of_answer(item["data"], file.name)
            self.has_telemetry = True
        else:
            file.fail(f"it holds neither Kubernetes objects nor DCGM metrics. {_HOW_TO_SAVE}")
