"""This module implements Ranks on torch.distributed.

The ranks agree over a group of their own, on the CPU. That never waits for a GPU, and fails at once
when a peer has gone, where NCCL would hang.
"""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from giveway.checkpoint._discovery import find_client
from giveway.checkpoint._errors import CheckpointError, describe_cause, warn
from giveway.checkpoint._ranks import SINGLE_PROCESS, Ranks

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)
"""How long a rank waits for another, which may be preparing data or writing a large model."""
_CONNECT_TIMEOUT = timedelta(seconds=60)
_ARRIVALS = "giveway/arrivals"
_ARRIVAL_POLL_INTERVAL = 0.05
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_BETWEEN_NODES = "^lo,docker,virbr"


class GlooRanks(Ranks):
    """These are the ranks of the default process group, joined in a new Gloo group."""

    def __init__(self) -> None:
        self.world = dist.group.WORLD
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.group = _connect()
        identities = self.gather(find_client().identity())
        self.is_reporter = identities.index(identities[self.rank]) == self.rank

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, self.group)
        return bool(flags.item())

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        with torch.device("cpu"):
            dist.all_gather_object(values, value, self.group)
        return values


def _connect() -> dist.ProcessGroup:
    """Return a new Gloo group, or raise soon if the ranks cannot reach each other.

    Gloo has one timeout for connecting and for waiting, so a first group only tries the connection.
    """
    _wait_for_all_ranks()
    with _interface_of_nccl():
        try:
            trial = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
            dist.all_reduce(torch.zeros(1, device="cpu"), group=trial)
        except RuntimeError as error:
            used = os.environ.get(_GLOO_INTERFACE) or f"the address of {socket.gethostname()}"
            raise CheckpointError(
                f"the ranks cannot reach each other over {used}. Set {_GLOO_INTERFACE} to the "
                f"network interface that joins the nodes. Gloo said: {describe_cause(error)}"
            ) from error
        group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    dist.destroy_process_group(trial)
    return group


def _wait_for_all_ranks() -> None:
    """Wait through the launcher's store, so that a late rank is not taken for a bad network."""
    store = dist.distributed_c10d._get_default_store()
    size = dist.get_world_size()
    began = time.monotonic()
    has_warned = False
    # The count goes on rising if the script makes a second process group on the same store.
    arrived = store.add(_ARRIVALS, 1)
    goal = arrived + (-arrived % size)
    while (missing := goal - store.add(_ARRIVALS, 0)) > 0:
        waited = timedelta(seconds=time.monotonic() - began)
        problem = f"{missing} of {size} ranks have not reached Giveway's helper, as each must"
        if waited > _TIMEOUT:
            raise CheckpointError(f"{problem}.")
        if waited > _CONNECT_TIMEOUT and not has_warned and arrived % size == 1:
            has_warned = True
            warn(f"waiting, since {problem}.")
        time.sleep(_ARRIVAL_POLL_INTERVAL)


@contextlib.contextmanager
def _interface_of_nccl() -> Iterator[None]:
    """Have Gloo use the network that NCCL does, unless it has been given one.

    Left alone, Gloo takes the address of the host's name, which other nodes often cannot reach.
    """
    pattern = os.environ.get("NCCL_SOCKET_IFNAME")
    if not pattern and _has_other_nodes() and _is_host_name_loopback():
        pattern = _BETWEEN_NODES
    interface = _find_interface(pattern) if pattern else None
    if not interface or os.environ.get(_GLOO_INTERFACE):
        yield
        return
    os.environ[_GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE]


def _has_other_nodes() -> bool:
    local_size = os.environ.get("LOCAL_WORLD_SIZE")
    return bool(local_size and int(local_size) < dist.get_world_size())


def _is_host_name_loopback() -> bool:
    try:
        return ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback
    except OSError:
        return True  # Gloo then falls back to loopback.


def _find_interface(pattern: str) -> str | None:
    """Return the first interface that has an address and fits one of NCCL's patterns.

    A pattern lists the beginnings of names, or whole names after "=". A "^" in front negates it.
    """
    is_negated = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    is_exact = pattern.startswith("=")
    listed = tuple(filter(None, pattern.removeprefix("=").split(",")))
    names = [name for _, name in socket.if_nameindex()]
    for name in sorted(names, key=lambda name: name == "lo"):
        is_listed = name in listed if is_exact else name.startswith(listed)
        if is_listed != is_negated:
            with contextlib.suppress(RuntimeError):  # It has no address.
                dist.ProcessGroupGloo.create_device(interface=name)
                return name
    return None


_cached: GlooRanks | None = None


def current_ranks() -> Ranks:
    """Return the ranks of this job. The first call for a process group is a collective one."""
    global _cached
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE") or 1) > 1:
            raise CheckpointError(
                "this is one of several ranks, and they cannot agree yet. "
                "Call torch.distributed.init_process_group() first."
            )
        return SINGLE_PROCESS
    if dist.get_world_size() == 1:
        return SINGLE_PROCESS
    if _cached is None or _cached.world is not dist.group.WORLD:
        _cached = GlooRanks()
    return _cached
