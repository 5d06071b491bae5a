"""This is the file in which `serve --slurm` tells commands what only it knows."""

from typing import NotRequired, TypedDict

from giveway._protocol.status import DecisionStatus, IdleStatus, StatusFile, TeamStatus

VARIABLE = "GIVEWAY_SLURM_STATUS"
"""On a login node, this names the copy that `--publish` keeps."""


class PublishedJob(TypedDict):
    """This is what the server knows of a running job."""

    started_at: float
    """A requeued job keeps its id, so this tells its runs apart."""
    utilisation: float | None
    idle: IdleStatus | None


class Contents(TypedDict):
    """This is what the server knows. Jobs go by their ids as Slurm prints them, such as `7_2`."""

    shadow: bool
    problems: list[str]
    teams: list[TeamStatus]
    jobs: dict[str, PublishedJob]
    decisions: dict[str, list[DecisionStatus]]


class Published(StatusFile, Contents):
    """This is the whole file."""

    dashboard: NotRequired[str]
    """Its link has a token, so only the server's own copy has it."""
