"""This module chooses the backend. The rest of the package does not know which it is."""

import logging
import os
import threading
from collections.abc import Mapping
from typing import TypedDict

from giveway._backends.choice import Choice, choose, open_backend
from giveway._backends.job_options import parse_namespace
from giveway._backends.job_spec import JobSpec
from giveway._backends.option_support import KUBERNETES, LOCAL, SLURM
from giveway._backends.protocol import StoredJobs
from giveway._protocol.client import NoAnswer, NoServer
from giveway._protocol.errors import UserError
from giveway._protocol.home import Home, find_home
from giveway._protocol.status import JobStatus
from giveway._slurm.commands import UnreachableError

AWAY = (NoServer, NoAnswer, UnreachableError)
"""These errors say that the scheduler is away. It may or may not have acted on the request."""

_log = logging.getLogger("giveway.jobs")

# A backend reads the umask by setting it, and two threads that did so at once would change it.
_submitting = threading.Lock()


def remark(text: str) -> None:
    """This logs, since a filter of `warnings` could raise after a job has been submitted."""
    _log.warning("giveway: %s", text)


class Where(TypedDict, total=False):
    """These options choose the scheduler. None means the default, as `giveway use` has set it."""

    kubernetes: bool | None
    slurm: bool | None
    kubeconfig: str | os.PathLike[str] | None
    context: str | None
    namespace: str | None


def choice_of(options: Mapping[str, object]) -> Choice:
    flags = {name: options.get(name) for name in (KUBERNETES, SLURM)}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise UserError(f"{name}: it must be True or False.")
    named = [name for name, flag in flags.items() if flag]
    if len(named) > 1:
        raise UserError("kubernetes and slurm cannot go together. Drop one.")
    given = {name: options.get(name) for name in ("kubeconfig", "context", "namespace")}
    details = {}
    for name, value in given.items():
        if value is None:
            continue
        if not (value and isinstance(value, str | os.PathLike)):
            raise UserError(f"{name}: it must be text, and not empty.")
        details[name] = os.path.abspath(value) if name == "kubeconfig" else os.fspath(value)
    try:
        parse_namespace(details.get("namespace", "default"))
    except ValueError as error:
        raise UserError(f"namespace: {error}.") from None
    otherwise = LOCAL if False in flags.values() else None
    choice = choose(next(iter(named), otherwise), **details)
    if details and choice.backend != KUBERNETES:
        raise UserError(f"{next(iter(details))} is for a cluster. Add kubernetes=True.")
    return choice


class Scheduler:
    """This is the scheduler that `giveway run` would use. Its methods raise UserError."""

    def __init__(self, options: Mapping[str, object]) -> None:
        """Of the options, only those of `Where` are read."""
        self._choice = choice_of(options)
        self._home = find_home()
        self.backend = open_backend(self._choice, remark, home=self._home)

    @property
    def is_local(self) -> bool:
        return self._choice.backend == LOCAL

    @property
    def shares_files(self) -> bool:
        """Whether a job has this process's files, folder, environment and Python."""
        return self._choice.backend != KUBERNETES

    @property
    def call_prefix(self) -> str:
        """What its calls' folders begin with. A scheduler knows only which of its own are over."""
        return "slurm-call-" if self._choice.backend == SLURM else "call-"

    @property
    def where(self) -> Where:
        """The options by which another process finds this scheduler."""
        backend, kubeconfig, context, namespace = self._choice
        if backend == SLURM:
            return Where(slurm=True)
        return Where(
            kubernetes=backend == KUBERNETES,
            kubeconfig=kubeconfig,
            context=context,
            namespace=namespace,
        )

    def check(self, spec: JobSpec) -> None:
        """Refuse a job as `submit` would, and submit nothing."""
        with _submitting:
            self.backend.dry_run(spec)

    def submit(self, spec: JobSpec) -> JobStatus:
        with _submitting:
            job = self.backend.submit(spec)
        if job.get("over_cap"):
            remark(
                f"warning: job {job['id']} is beyond team {job['team']}'s cap on protected GPUs. "
                f"See 'giveway why {job['id']}'."
            )
        if (reason := job["reason"]) and reason["kind"] == "reserved":
            remark(f"job {job['id']} cannot start yet: {reason['text']}.")
        return job

    def look_up(self, job_id: str, *, for_output: bool = False) -> JobStatus:
        """Return a job, from the job store if no server is running."""
        backend = self.backend
        if self.is_local:
            # A backend keeps the copy of the store that it first read, so each look needs its own.
            backend = open_backend(self._choice, remark, _open_store, self._home)
        return next(backend.watch(job_id, for_output=for_output))


def _open_store(home: Home) -> StoredJobs:
    from giveway._drivers.local import offline

    return offline.StoredJobs(home)
