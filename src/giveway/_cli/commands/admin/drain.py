"""`giveway drain` closes GPUs to new jobs, or opens them again."""

from argparse import ArgumentParser, Namespace

from giveway._cli.options.backend import backend_of
from giveway._cli.options.values import whole_number
from giveway._cli.printing.phrases import gpu_noun

EXAMPLES = ["giveway drain 2-3", "giveway drain --undo 2-3"]

_gpu_number = whole_number(0, 9999)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("gpus", nargs="+", type=_gpu_numbers, metavar="GPU", help="their numbers, as in 2 or 0-3,6")
    add("--undo", action="store_true", help="let jobs onto them again")


def main(arguments: Namespace) -> int:
    numbers = sorted({number for group in arguments.gpus for number in group})
    backend = backend_of(arguments)
    if arguments.undo:
        result = backend.undo_drains({"cards": numbers, "nodes": []})
    else:
        result = backend.drain(
            {"cards": numbers, "nodes": [], "start": None, "duration": None, "reason": ""}
        )
    for gpu in (each for each in result["gpus"] if each["index"] in numbers):
        line = f"{gpu_noun(virtual=gpu['virtual'])} {gpu['index']} is {gpu['state']}"
        if gpu["jobs"] and not arguments.undo:
            line += f"; {_describe_remaining(gpu['jobs'])}"
        print(line)
    return 0


def _describe_remaining(job_ids: list[str]) -> str:
    if len(job_ids) == 1:
        return f"job {job_ids[0]} runs on until it ends"
    return f"jobs {', '.join(job_ids)} run on until they end"


def _gpu_numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for span in text.split(","):
        ends = [_gpu_number(end) for end in span.split("-", 1)]
        numbers += range(min(ends), max(ends) + 1)
    return numbers
