"""This module runs the child that evaluates selectors, and shares its time between them."""

import contextlib
import importlib.util
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

import msgspec

from giveway._kube.translate.dra.cel.messages import Answer, DeviceView, Fault, Question, Verdict

_CHILD = "giveway._kube.translate.dra.cel.child"
_DEVICES_PER_QUESTION = 500
_FREE_SECONDS = 1.0
_MOST_SECONDS_PER_DEVICE = 0.002
"""Past its free seconds, a selector may take this much CPU time on average."""
_MOST_ATTEMPTS = 3
_NO_LIBRARY = Fault(
    "unsupported",
    "needs a CEL library, which the scheduler lacks. "
    "An administrator can install it with: pip install 'giveway[dra]'",
)


@dataclass
class Evaluation:
    """This is the work of one selector on some devices. It ends with all verdicts, or a fault."""

    expression: str
    devices: list[DeviceView]
    verdicts: list[Verdict] = field(default_factory=list)
    fault: Fault | None = None
    cpu_seconds: float = 0


class Evaluator:
    """An evaluator gives evaluations short turns, so that a slow one hardly delays the others.

    Its thread and its child start with the first evaluation.
    """

    def __init__(self) -> None:
        self._waiting: SimpleQueue[Evaluation | None] = SimpleQueue()
        self._ended: SimpleQueue[Evaluation] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._child: subprocess.Popen[bytes] | None = None

    def begin(self, evaluation: Evaluation) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="selectors", daemon=True)
            self._thread.start()
        self._waiting.put(evaluation)

    def next_ended(self, seconds: float) -> Evaluation | None:
        try:
            return self._ended.get(timeout=max(0, seconds))
        except Empty:
            return None

    def close(self) -> None:
        if self._thread:
            with contextlib.suppress(Empty):
                while True:
                    self._waiting.get_nowait()
            self._waiting.put(None)
            self._thread.join()
            self._thread = None

    def _run(self) -> None:
        while evaluation := self._waiting.get():
            done = len(evaluation.verdicts)
            devices = evaluation.devices[done : done + _DEVICES_PER_QUESTION]
            answer = self._ask(Question(evaluation.expression, devices))
            evaluation.verdicts += answer.verdicts
            evaluation.cpu_seconds += answer.cpu_seconds
            evaluation.fault = answer.fault
            allowed = _FREE_SECONDS + _MOST_SECONDS_PER_DEVICE * len(evaluation.verdicts)
            if evaluation.cpu_seconds > allowed:
                evaluation.fault = Fault("runaway", "takes too long")
            has_ended = evaluation.fault or len(evaluation.verdicts) == len(evaluation.devices)
            (self._ended if has_ended else self._waiting).put(evaluation)
        self._end_child()

    def _ask(self, question: Question) -> Answer:
        if importlib.util.find_spec("cel_expr_python") is None:
            return Answer(fault=_NO_LIBRARY)
        trouble = ""
        # Something else may have ended the child, which is no fault of this selector.
        for _ in range(_MOST_ATTEMPTS):
            try:
                line = self._exchange(msgspec.json.encode(question) + b"\n")
                answer = msgspec.json.decode(line, type=Answer)
            except (OSError, msgspec.DecodeError) as error:
                status = self._end_child()
                if status == -signal.SIGPROF:
                    return Answer(fault=Fault("runaway", "takes too long"))
                if status in (-signal.SIGABRT, -signal.SIGSEGV):
                    return Answer(fault=Fault("runaway", "takes too much memory"))
                trouble = str(error) if status is None else f"it ended with status {status}"
                continue
            if answer.fault and answer.fault.kind == "runaway":
                self._end_child()  # It may have little memory left.
            return answer
        text = f"could not be evaluated, since 'python -m {_CHILD}' fails: {trouble}"
        return Answer(fault=Fault("not-run", text))

    def _exchange(self, line: bytes) -> bytes:
        if self._child is None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", _CHILD],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._child.stdin
        assert self._child.stdout
        self._child.stdin.write(line)
        self._child.stdin.flush()
        return self._child.stdout.readline()

    def _end_child(self) -> int | None:
        """Close its input, which ends it, and return its status."""
        child, self._child = self._child, None
        if child is None:
            return None
        child.communicate()
        return child.returncode
