"""This module gives each run a TCP port on which its ranks can meet."""

import contextlib
import random
import socket
from collections.abc import Iterator
from typing import NamedTuple

_PORTS = range(12_000, 19_000)
"""These lie below the launchers' own 29500, and the ports that the kernel hands out."""
_TRIES = 100


class ReservedPort(NamedTuple):
    """No run of any server on this machine is given the port while `claim` is open anywhere."""

    number: int
    claim: int
    """The descriptor of a socket that is named after the port."""


@contextlib.contextmanager
def reserve_port() -> Iterator[ReservedPort]:
    """Reserve a port that nothing listens on. It is left free for the job to bind."""
    for number in random.sample(_PORTS, _TRIES):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0giveway-port-{number}")
                with socket.socket() as probe:
                    probe.bind(("", number))
            except OSError:
                continue
            yield ReservedPort(number, claim.fileno())
            return
    raise OSError(f"no TCP port from {_PORTS.start} to {_PORTS.stop - 1} is free")
