"""This module refuses saved Kubernetes objects of which some are missing.

YAML that is cut off is mostly still YAML, and one page of a list looks much like the whole list.
"""

from collections.abc import Iterator
from typing import Any

from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._sources.files.documents import dig, is_json, read_documents
from giveway._sources.files.text_file import TextFile


class WholeLists:
    """This reads the documents in some files. The pages of a list may be in any of them."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        # The pages of one list have the same kind and resourceVersion.
        self._file_by_continued_list: dict[tuple[str, str], str] = {}
        self._ended_lists: set[tuple[str, str]] = set()

    def read(self, file: TextFile) -> Iterator[tuple[int, Any]]:
        """Yield what `read_documents` does. Call `check_pages` after the last file."""
        is_yaml = not is_json(file)
        document = None
        for number, document in read_documents(file, self._advice):
            if isinstance(document, dict) and "items" in document:
                # kubectl sorts the keys, so a list's kind comes after its items.
                if is_yaml and "apiVersion" in document and not document.get("kind"):
                    file.fail(f"it is cut short: no 'kind: List' follows its items. {self._advice}")
                self._note_page(document, file.name)
            elif dig(document, "kind") == "Status" and document.get("status") == "Failure":
                said = quoted(str(document.get("message")))
                file.fail(f"it holds an error from the API server, {said}. {self._advice}")
            yield number, document
        if is_yaml and _lacks_its_end(document):
            kind = dig(document, "kind")
            file.fail(f"it is cut short: its last {kind} is not whole. {self._advice}")

    def check_pages(self) -> None:
        for listed, name in self._file_by_continued_list.items():
            if listed not in self._ended_lists:
                problem = f"its {listed[0]} has metadata.continue, and the last page is missing."
                raise UserError(f"{name}: {one_line(problem)} {self._advice}")

    def _note_page(self, page: dict[str, Any], file_name: str) -> None:
        kind = str(page.get("kind", "List"))
        version = dig(page, "metadata", "resourceVersion") or ""
        if dig(page, "metadata", "continue"):
            self._file_by_continued_list[kind, str(version)] = file_name
        elif version or (kind != "List" and "metadata" in page):
            # A plain List with no version may hold anything, so it ends no other.
            self._ended_lists.add((kind, str(version)))


def _lacks_its_end(raw: Any) -> bool:
    """Return whether a pod or node lacks a late field that an API server always gives it."""
    is_from_server = bool(dig(raw, "metadata", "resourceVersion"))
    match dig(raw, "kind"):
        case "Pod":
            return not raw.get("spec") or (is_from_server and not dig(raw, "status", "phase"))
        case "Node":
            return is_from_server and not dig(raw, "status", "capacity")
    return False
