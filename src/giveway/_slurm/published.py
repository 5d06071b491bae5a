"""This is the file in which `serve --slurm` tells commands what only it knows."""

from typing import NotRequired, TypedDict

from giveway._protocol.status import DecisionStatus, IdleStatus, TeamStatus

VARIABLE = "GIVEWAY_SLURM_STATUS"
"""On a login node, this names the copy that `--publish` keeps."""
FILE_NAME = "status.json"
"""The server's own copy has this name in its state folder."""


class PublishedJob(TypedDict):
    """This is what the server knows of a running job."""

    started_at: float
    """A requeued job keeps its id, so this tells its runs apart."""
    utilisation: float | None
    idle: IdleStatus | None


class Published(TypedDict):
    """This is the whole file. Jobs go by their ids as Slurm prints them, such as `7_2`."""

    version: str
    host: str
    shadow: bool
    written_at: float
    stale_at: float
    """If the file has not been written again by then, the server has stopped."""
    problems: list[str]
    teams: list[TeamStatus]
    jobs: dict[str, PublishedJob]
    decisions: dict[str, list[DecisionStatus]]
    dashboard: NotRequired[str]
    """Its link has a token, so only the server's own copy has it."""
