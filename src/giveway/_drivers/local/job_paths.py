"""This module fills the placeholders in the paths and variables that a user gave a job."""

import os
from pathlib import Path

from giveway._protocol.command.placeholders import fill, tells_tasks_apart, variable_for
from giveway._protocol.home import Home
from giveway._store.records import JobRecord


def output_path(record: JobRecord, key: str = "output") -> str | None:
    """Return the file that the user named for this attempt's "output" or "error_output"."""
    pattern = record.launch.get(key)
    return _path(record, pattern) if pattern else None


def named_checkpoint_folder(record: JobRecord) -> str | None:
    """Return the checkpoint folder, if the user named it. Only that user may make or open it."""
    pattern = record.launch.get("checkpoint_dir")
    if not pattern:
        return None
    if record.task is not None and not tells_tasks_apart(pattern, list(record.values)):
        return os.path.join(_path(record, pattern), str(record.task))
    return _path(record, pattern)


def checkpoint_folder(home: Home, record: JobRecord) -> Path:
    if named := named_checkpoint_folder(record):
        return Path(named)
    return home.checkpoint_folder(record.id, record.launch.get("checkpoint_generation", 0))


def own_environment(record: JobRecord) -> dict[str, str]:
    """Return the submitter's environment, with the job's own variables and a task's values."""
    # A job that is submitted by a task is not that task.
    environment = {
        name: value
        for name, value in record.environment.items()
        if name != "GIVEWAY_TASK" and not name.startswith(variable_for(""))
    }
    values = _values(record)
    for name, pattern in record.launch.get("variables", {}).items():
        environment[name] = fill(pattern, values)
    if record.task is not None:
        environment["GIVEWAY_TASK"] = str(record.task)
    return environment | {variable_for(name): value for name, value in record.values.items()}


def _path(record: JobRecord, pattern: str) -> str:
    return os.path.join(record.launch["folder"], fill(pattern, _values(record)))


def _values(record: JobRecord) -> dict[str, str]:
    return {
        "id": record.id,
        "job": str(record.serial),
        "task": "" if record.task is None else str(record.task),
        "name": record.name or os.path.basename(record.launch["command"][0]),
        "user": record.spec.user,
        "attempt": str(record.progress.attempts),
        **record.values,
    }
