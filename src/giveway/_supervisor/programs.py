"""This module knows the programs that people put around a training script.

A wrapper with no handler for a signal needs no entry here, since the lack of one gives it away.
These have handlers, which pass a signal on too widely, or not at all, or kill soon afterwards.
"""

import signal

from giveway._supervisor.tree import Process

_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ash", "ksh", "ksh93", "mksh", "tcsh"})

_PAUSABLE = frozenset({"make", "gmake", "just", "xargs", "fish", "deepspeed.launcher.launch"})
"""These only start commands and wait for them, so a command needs nothing of them meanwhile."""

_WRAPPERS = _PAUSABLE | {
    *("conda", "mamba", "micromamba", "pixi", "uv", "uvx", "poetry", "pipenv", "pdm", "hatch"),
    *("timeout", "time", "flock", "parallel", "script"),
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch"),
    *("accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "ds", "deepspeed.launcher.runner"),
    *("mpirun", "mpiexec", "orterun", "prterun"),
}

_OUTPUT_RELAYS = frozenset({"conda", "mamba", "tee"})

# PyTorch gives these titles to any program that embeds torchrun, and to a DataLoader's workers.
_TORCHRUN_TITLE = "pt_elastic"
_DATA_WORKER_TITLE = "pt_data_worker"


def is_shell(process: Process) -> bool:
    return process.executable() in _SHELLS


def is_wrapper(process: Process) -> bool:
    """Return whether a process is known to run the job's work, and to do none of it."""
    return is_shell(process) or process.title == _TORCHRUN_TITLE or process.program() in _WRAPPERS


def can_be_paused(process: Process) -> bool:
    # torchrun cannot be, since its workers use a store that it serves.
    return is_shell(process) or process.program() in _PAUSABLE


def is_data_worker(process: Process) -> bool:
    return process.title == _DATA_WORKER_TITLE


def relays_output(process: Process) -> bool:
    """Return whether a process would die with the job's output, and ends by itself if left."""
    return process.program() in _OUTPUT_RELAYS and not process.catches(signal.SIGTERM)


def has_exit_trap(shell: Process) -> bool:
    """Return whether a shell catches every fatal signal, as bash does for `trap ... EXIT`."""
    return shell.catches(signal.SIGVTALRM)


def is_in_background(process: Process) -> bool:
    """Return whether a script started a process with `&`, which makes it ignore SIGQUIT."""
    return process.ignores(signal.SIGQUIT)
