"""This module chooses a backend: the one that is named, else the default, else this machine's.

It is on the path of `giveway run`, so it imports a cluster's backend only when that is chosen.
It does not postpone its annotations, since a NamedTuple takes a millisecond to compile such ones.
"""

import json
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from giveway._backends.local import LocalBackend
from giveway._backends.option_support import KUBERNETES, LOCAL, PLACES, SLURM
from giveway._protocol.errors import UserError, suggest
from giveway._protocol.home import Home, find_home, settings_folder
from giveway._protocol.run_files import write_json

if TYPE_CHECKING:
    from giveway._backends.protocol import Backend, Remark, StoredJobs

VARIABLE = "GIVEWAY_BACKEND"


class Choice(NamedTuple):
    """A Choice is a backend's name, with what that backend needs to find its scheduler.

    It is stored as the default, so its fields' names must stay.
    """

    backend: str = LOCAL
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    """Where Giveway runs in the cluster."""


def choose(
    backend: str | None = None,
    kubeconfig: str | None = None,
    context: str | None = None,
    namespace: str | None = None,
) -> Choice:
    """Return what is named here, with the default for what is not."""
    if backend in (LOCAL, SLURM):
        return Choice(backend)
    if kubeconfig or context:
        return Choice(KUBERNETES, kubeconfig, context, namespace)  # It may be another cluster.
    backend = backend or backend_in_environment()
    if backend == LOCAL:
        return Choice()
    default = saved_default()
    choice = default if backend in (None, default.backend) else Choice(str(backend))
    return choice._replace(namespace=namespace or choice.namespace)


def backend_in_environment() -> str | None:
    if name := os.environ.get(VARIABLE):
        if name not in PLACES:
            raise UserError(f"{VARIABLE} names no backend. {suggest(name, PLACES)}")
        return name
    # A job of this machine, and its hooks, ask about their own. A cluster's ids have a slash.
    job_id = os.environ.get("GIVEWAY_JOB_ID")
    return LOCAL if job_id and "/" not in job_id else None


def saved_default() -> Choice:
    path = _default_file()
    try:
        with open(path, "rb") as file:
            saved = json.load(file)
        choice = Choice(*(saved.get(field) for field in Choice._fields))
        if choice.backend in PLACES and all(isinstance(each, str | None) for each in choice):
            return choice
    except (FileNotFoundError, NotADirectoryError):
        return Choice()
    except PermissionError:
        # After `su`, HOME may still be another user's, whose default is none of this one's.
        if not os.path.exists(path):
            return Choice()
    except (OSError, ValueError, AttributeError, TypeError, RecursionError):
        pass
    # To go on would send a job, or a cancel, to another scheduler than was meant.
    raise UserError(f"your default backend cannot be read from {path}. Set it with 'giveway use'.")


def save_default(choice: Choice) -> None:
    path = _default_file()
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        write_json(path, choice._asdict())
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}.", os.EX_IOERR) from None


def open_backend(
    choice: Choice,
    remark: "Remark",
    open_store: Callable[[Home], "StoredJobs"] | None = None,
    home: Home | None = None,
    job_namespace: str | None = None,
) -> "Backend":
    """With `open_store`, this machine's backend reports jobs even while no server is running."""
    if choice.backend == LOCAL:
        return LocalBackend(home or find_home(), remark, open_store)
    if choice.backend == SLURM:
        from giveway._backends.slurm.backend import SlurmBackend

        return SlurmBackend(remark)
    from pathlib import Path

    from giveway._backends.kubernetes import KubernetesBackend

    kubeconfig = Path(choice.kubeconfig) if choice.kubeconfig else None
    return KubernetesBackend(kubeconfig, choice.context, choice.namespace, remark, job_namespace)


def _default_file() -> str:
    return os.path.join(settings_folder(), "default-backend.json")
