"""This module warns of commands that take a job out of a machine's server's hands."""

import re
from collections.abc import Iterator, Sequence

from giveway._backends.scripts import shell_text_of

_DOCKER = r"\b(docker|nerdctl)[ -]+(container +|compose +)?(run|up|exec|start)\b"
_FIXED_GPUS = r"\bCUDA_VISIBLE_DEVICES=[\"']?\d"
_LAUNCHER = r"(?:^|[\s/@;&(])(deepspeed|accelerate +launch) +(.*?)\S+\.py\b"
_GPU_OPTION = r"--(num.gpus?|include|exclude|gpu.ids)\b"


def command_warnings(command: Sequence[str], folder: str) -> Iterator[str]:
    """Yield a warning for each trouble in a command, or in a shell script that it names."""
    # The server adapts a launcher that is a word of the command, but cannot edit a script.
    script = shell_text_of(command, folder)
    everything = " ".join(word for word in command if " " not in word) + "\n" + script

    # The plain tests come first, since compiling the patterns would slow every `run` down.
    if ("docker" in everything or "nerdctl" in everything) and re.search(_DOCKER, everything):
        yield (
            "a container belongs to its daemon, not to the job. Giveway cannot kill it or choose "
            "its GPUs, and counts their use as outside use. Give it --init and "
            '--gpus "\\"device=$GIVEWAY_GPU_UUIDS\\"", from a shell inside the job.'
        )
    if "CUDA_VISIBLE_DEVICES=" in everything and re.search(_FIXED_GPUS, everything):
        yield "the command sets CUDA_VISIBLE_DEVICES, and so may use GPUs that it was not given."
    if "deepspeed" in script or "accelerate" in script:
        yield from dict.fromkeys(_launcher_warnings(script))


def _launcher_warnings(script: str) -> Iterator[str]:
    for launcher, options in re.findall(_LAUNCHER, script, re.MULTILINE):
        if option := re.search(_GPU_OPTION, options):
            yield (
                f"with {option[0]}, {launcher} in a script may use GPUs that the job was not "
                "given. Leave that option out."
            )
        port = "--master_port" if launcher == "deepspeed" else "--main_process_port"
        if not re.search(r"--(master|main.process).port", options):
            yield (
                f"{launcher} in a script listens on port 29500, as another job's may. "
                f'Give it {port} "$MASTER_PORT".'
            )
