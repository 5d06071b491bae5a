"""This program answers questions about selectors, one to a line, until its input ends.

The kernel ends it if one evaluation takes too much CPU time, and refuses it much memory.
"""

import re
import resource
import signal
import sys
import time
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import msgspec
from cel_expr_python import cel

from giveway._kube.translate.dra.cel import library
from giveway._kube.translate.dra.cel.messages import Answer, DeviceView, Fault, Question, Verdict

_MOST_SECONDS_FOR_A_STEP = 0.5
_SECONDS_FOR_A_TURN = 0.05
_MOST_EXTRA_BYTES = 128 << 20
_DOMAIN = re.compile(r"""(\bdevice\s*\.\s*(?:attributes|capacity)\s*)\[([\w\s"'.+-]+)\]""")
_STATUS = re.compile(r"^[A-Z_]+: (ERROR: <input>:)?| \[[A-Z_]+\]$")

_environment = cache(library.environment)


@lru_cache(maxsize=16)
def _compile(expression: str) -> cel.Expression:
    # A domain that a device lacks reads as empty, and yet is not among its domains.
    return _environment().compile(_DOMAIN.sub(r"\1[?\2].orValue(dyn({}))", expression))


def _answer(question: Question) -> Answer:
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS_FOR_A_STEP)
    try:
        program = _compile(question.expression)
    except RuntimeError as error:
        return Answer(fault=Fault("unsupported", f"cannot be compiled here: {_plain(error)}"))

    verdicts = []
    turn_ends = time.process_time() + _SECONDS_FOR_A_TURN
    for device in question.devices:
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS_FOR_A_STEP)
        try:
            verdicts.append(_verdict(program, device))
        except MemoryError:
            return Answer(fault=Fault("runaway", "takes too much memory"))
        except RuntimeError as error:
            if "budget" in str(error):
                return Answer(fault=Fault("runaway", "loops too many times"))
            verdicts.append(_plain(error))
        if time.process_time() > turn_ends:
            break
    return Answer(verdicts, time.process_time() - started)


def _verdict(program: cel.Expression, device: DeviceView) -> Verdict:
    try:
        variable = _variable(device)
    except ValueError as error:
        return str(error)
    result = program.eval(data={"device": variable})
    if result.type() == cel.Type.BOOL:
        return bool(result.value())
    if result.type() == cel.Type.ERROR:
        return _plain(result.value())
    return "its result is neither true nor false"


def _variable(device: DeviceView) -> dict[str, Any]:
    attributes: dict[str, dict[str, Any]] = {}
    for qualified, type_name, stated in device.attributes:
        values: list[Any] = list(stated) if isinstance(stated, tuple) else [stated]
        if type_name.startswith("version"):
            values = [library.semver(each) for each in values]
        domain, _, name = qualified.partition("/")
        attributes.setdefault(domain, {})[name] = values if isinstance(stated, tuple) else values[0]
    capacity: dict[str, dict[str, bytes]] = {}
    for qualified, amount in device.capacity:
        domain, _, name = qualified.partition("/")
        capacity.setdefault(domain, {})[name] = library.quantity_of(amount)
    return {
        "driver": device.driver,
        "allowMultipleAllocations": device.is_shared,
        "attributes": attributes,
        "capacity": capacity,
    }


def _plain(error: object) -> str:
    """Return the first line of an error, without the library's status code."""
    return _STATUS.sub("", str(error).partition("\n")[0])[:200]


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    most = pages * resource.getpagesize() + _MOST_EXTRA_BYTES
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or soft > most:
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))


def main() -> None:
    _compile("true")
    _limit_resources()
    for line in sys.stdin.buffer:
        answer = _answer(msgspec.json.decode(line, type=Question))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(msgspec.json.encode(answer) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
