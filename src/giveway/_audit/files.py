"""Saved files, each known by what is in it: Kubernetes objects, or DCGM's values."""

from giveway._audit.objects import Objects
from giveway._sources.files.documents import dig, is_json, items_of, read_documents
from giveway._sources.files.text_file import TextFile
from giveway._sources.telemetry import snapshots
from giveway._sources.telemetry.snapshots import Sample

_HOW = "Save it with: kubectl get nodes,pods -A -o json"


class Saved:
    """`at` is when the newest of the files was written."""

    def __init__(self) -> None:
        self.objects = Objects()
        self.samples: list[Sample] = []
        self.has_telemetry = False
        self.at = 0.0

    def read(self, name: str) -> None:
        with TextFile(name) as file:
            self.at = max(self.at, file.written_at)
            self._take(file)

    def take(self, content: bytes, source: str) -> None:
        with TextFile(source, content) as file:
            self._take(file)

    def _take(self, file: TextFile) -> None:
        if not file.head:
            file.fail(f"it is empty. {_HOW}")
        if not is_json(file) and snapshots.is_scrape(file.head) and "apiVersion" not in file.head:
            text = file.whole(snapshots.MAX_SCRAPE_MIB, "Save each node's scrape by itself.")
            self.samples += snapshots.samples_of_scrape(text.strip(), file.name)
            self.has_telemetry = True
            return
        for _, document in read_documents(file, _HOW):
            if isinstance(document, dict) and "items" in document:
                self.objects.seen.add("a list")
            for each in items_of(document):
                if dig(each, "kind"):
                    self.objects.add(each, file.name)
                elif dig(each, "status") and "data" in each:
                    self.samples += snapshots.samples_of_answer(each["data"], file.name)
                    self.has_telemetry = True
                else:
                    file.fail(f"it holds neither Kubernetes objects nor DCGM's values. {_HOW}")
