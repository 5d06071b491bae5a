"""This module fits a `deepspeed` or `accelerate launch` command to the job's GPUs and port.

Neither takes its port from the environment, and both have options that replace
CUDA_VISIBLE_DEVICES. Here those options count the job's own GPUs, from 0.
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of

_DEEPSPEED = ("deepspeed", "ds", "deepspeed.launcher.runner")
_ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli")
_ACCELERATE_LAUNCH = ("accelerate-launch", "accelerate.commands.launch")

_PREFIXES = {
    *("conda", "mamba", "micromamba", "pixi", "uv", "poetry", "pipenv", "pdm", "hatch"),
    *("env", "nice", "ionice", "nohup", "stdbuf", "taskset", "numactl", "time", "timeout"),
}
"""These run the command that follows their own arguments."""
_PREFIX_FLAGS = ("--", "--no-capture-output", "--live-stream", "--no-sync", "--frozen", "--locked")

_SCRIPT_FLAGS = ("-m", "--module", "--no_python")
"""These take no value, and mean that the script's name need not end in .py."""
_SCRIPT_ENDINGS = (".py", ".sh")

_OTHER_MACHINES = re.compile(
    r"--(nnodes|num.nodes|num.machines)[= ](?!1\b)|--hostfile|--node.rank[= ](?!0\b)"
)


class Fitted(NamedTuple):
    """This is a command as it is run."""

    command: list[str]
    gpus: list[int] | None = None
    """Which of the job's GPUs DeepSpeed is to see, from 0. It is None for any other command."""


class _Option(NamedTuple):
    """This is one of a launcher's options, and the words of the command that it takes up."""

    name: str
    value: str
    words: range


def spans_machines(command: Sequence[str]) -> bool:
    """Return whether a command meets ranks on other machines, which expect the usual port."""
    return bool(_OTHER_MACHINES.search(" ".join(command)))


def fit_command(command: list[str], visible: list[str], port: int) -> Fitted:
    """Fit a command to a job's GPUs. Raise UserError if it names one that the job lacks."""
    if not spans_machines(command):
        for index, name in _programs(command):
            if name in _DEEPSPEED:
                return _fit_deepspeed(command, index + 1, visible, port)
            if name in _ACCELERATE_LAUNCH:
                return _fit_accelerate(command, index + 1, visible, port)
            if name in _ACCELERATE and command[index + 1 : index + 2] == ["launch"]:
                return _fit_accelerate(command, index + 2, visible, port)
    return Fitted(command)


def check_command(command: list[str], gpus: int) -> None:
    """Refuse now a command that `fit_command` would refuse after its wait in the queue."""
    fit_command(command, [str(number) for number in range(gpus)], port=0)


def _programs(command: list[str]) -> Iterator[tuple[int, str]]:
    """Yield the words that may name a program, and not an argument as in `conda run -n NAME`."""
    for index, word in enumerate(command):
        name = os.path.basename(word)
        before = command[index - 1]
        is_a_value = before.startswith("-") and "=" not in before and before not in _PREFIX_FLAGS
        if index == 0 or not is_a_value:
            if name.startswith("python"):
                if command[index + 1 : index + 2] == ["-m"] and len(command) > index + 2:
                    yield index + 2, command[index + 2]
                return
            # Without a script, it may be `uv pip install deepspeed`.
            if index == 0 or any(map(_shows_a_script, command[index + 1 :])):
                yield index, name
        if (index == 0 and name not in _PREFIXES) or word.endswith(_SCRIPT_ENDINGS):
            return


def _shows_a_script(word: str) -> bool:
    return word.endswith(_SCRIPT_ENDINGS) or word in _SCRIPT_FLAGS


def _options(command: list[str], index: int) -> Iterator[_Option]:
    """Yield a launcher's options, which end where its script is named."""
    while index < len(command) and command[index].startswith("-"):
        name, equals, value = command[index].partition("=")
        name = name[:2] + name[2:].replace("-", "_")
        end = index + 1
        if not equals and name not in _SCRIPT_FLAGS and end < len(command):
            following = command[end]
            if not (re.match(r"-\D", following) or following.endswith(_SCRIPT_ENDINGS)):
                value = following
                end += 1
        yield _Option(name, value, range(index, end))
        index = end


def _fit_deepspeed(command: list[str], start: int, visible: list[str], port: int) -> Fitted:
    chosen = list(range(len(visible)))
    choosing: list[_Option] = []
    for option in _options(command, start):
        if option.name in ("--num_gpus", "--num_gpu", "--num_accelerators"):
            if option.value.isdecimal() and int(option.value) > 0 and visible:
                _check_in_job(option, [int(option.value) - 1], visible)
                chosen = chosen[: int(option.value)]
        elif option.name in ("-i", "--include", "-e", "--exclude"):
            if slots := option.value.partition(":")[2]:
                named = _gpu_numbers(option, slots, visible)
                is_include = option.name in ("-i", "--include")
                chosen = [number for number in chosen if (number in named) == is_include]
        elif option.name != "--num_nodes":  # DeepSpeed refuses even 1 beside CUDA_VISIBLE_DEVICES.
            continue
        choosing.append(option)
    if visible and not chosen:
        raise UserError("deepspeed's --exclude leaves none of the job's GPUs. Leave it out.")

    # Without them, DeepSpeed follows CUDA_VISIBLE_DEVICES. On the first GPUs, they do no harm.
    is_on_first_gpus = visible == [str(number) for number in range(len(visible))]
    counts_only = any(option.name.startswith(("--num_gpu", "--num_acc")) for option in choosing)
    if visible and not (is_on_first_gpus and counts_only):
        dropped = {index for option in choosing for index in option.words}
        command = [word for index, word in enumerate(command) if index not in dropped]
    # The user's own port comes later in the command, and so prevails.
    return Fitted([*command[:start], f"--master_port={port}", *command[start:]], chosen)


def _fit_accelerate(command: list[str], start: int, visible: list[str], port: int) -> Fitted:
    gpu_ids = "all"  # This prevails over the ids in Accelerate's configuration file.
    dropped: set[int] = set()
    for option in _options(command, start):
        if option.name == "--gpu_ids" and option.value != "all":
            numbers = _gpu_numbers(option, option.value, visible)
            gpu_ids = ",".join(visible[number] for number in numbers)
            dropped.update(option.words)
    rest = [word for index, word in enumerate(command) if index >= start and index not in dropped]
    return Fitted([*command[:start], f"--main_process_port={port}", f"--gpu_ids={gpu_ids}", *rest])


def _gpu_numbers(option: _Option, text: str, visible: list[str]) -> list[int]:
    if not re.fullmatch(r"\d{1,4}(,\d{1,4})*,?", text, re.ASCII):
        raise UserError(
            f"cannot tell which GPUs '{option.name} {option.value}' means. "
            "Leave it out, and the launcher uses those that the job is given."
        )
    numbers = [int(number) for number in text.split(",") if number]
    _check_in_job(option, numbers, visible)
    return numbers


def _check_in_job(option: _Option, numbers: list[int], visible: list[str]) -> None:
    if max(numbers) >= len(visible):
        gpus = count_of(len(visible), "GPU")
        raise UserError(
            f"'{option.name} {option.value}' goes beyond the job's {gpus}, which count from 0. "
            "Ask for more with --gpus, or leave it out: the launcher then uses all of the job's."
        )
