"""This module decides whether an automatic server can give a job its submitter's surroundings.

An ordinary user cannot undo `nice`, or raise a hard limit. A server that was started under either
therefore gives its place to one that a freer submitter starts. Jobs keep running meanwhile.
"""

import os
from collections.abc import Mapping

from giveway._supervisor.surroundings import Surroundings, held_back_in, surroundings_of

_CHOICE_OF_GPUS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GIVEWAY_VIRTUAL_GPUS")


class Submitter:
    """A Submitter is the process that sent a job, compared with this server's."""

    def __init__(self, pid: int, environment: Mapping[str, str]) -> None:
        # A process in another PID namespace has the id 0.
        self.surroundings: Surroundings = surroundings_of(pid) if pid else {}
        self._environment = environment
        self._server = surroundings_of(os.getpid())
        self._denied = held_back_in(self._server, self.surroundings)

    @property
    def would_start_a_better_server(self) -> bool:
        """Whether its server would be freer in some way, worse in none, and have the same GPUs."""
        return (
            bool(self._denied)
            and not held_back_in(self.surroundings, self._server)
            and all(self._environment.get(name) == os.environ.get(name) for name in _CHOICE_OF_GPUS)
        )

    def warnings(self) -> list[str]:
        if not self._denied:
            return []
        return [
            f"the server was started with a stricter {' and '.join(self._denied)} than yours, "
            "which its jobs inherit. After 'giveway stop', the next 'giveway run' starts another."
        ]
