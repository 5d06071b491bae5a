"""This module names what a command is about, in a cluster."""

from typing import NamedTuple
from urllib.parse import quote


class Name(NamedTuple):
    """This is the namespace and name of a pod or a workload. A gang's name has a slash."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def is_gang(self) -> bool:
        return "/" in self.name

    @property
    def namespace_path(self) -> str:
        return f"/api/v1/namespaces/{quote(self.namespace, safe='')}"

    @property
    def path(self) -> str:
        return f"{self.namespace_path}/pods/{quote(self.name, safe='')}"


def jobs_path(namespace: str) -> str:
    return f"/apis/batch/v1/namespaces/{quote(namespace, safe='')}/jobs"
