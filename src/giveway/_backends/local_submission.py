"""This module turns a JobSpec into the request that a machine's server takes."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from giveway._backends.exit_codes import NOT_EXECUTABLE, NOT_FOUND
from giveway._backends.option_support import LOCAL, refuse_unsupported
from giveway._protocol.command.script_changes import fingerprints
from giveway._protocol.errors import UserError
from giveway._protocol.home import settings_folder

if TYPE_CHECKING:
    from giveway._backends.job_spec import JobSpec


def submit_request(spec: JobSpec) -> dict[str, Any]:
    """Return the server's request for a job that is to run as a child of this process would."""
    refuse_unsupported(LOCAL, spec)
    folder = spec.folder or current_folder()
    check_programs(spec)
    # An older server knows fewer options, so those that are not given are not sent.
    defaults = spec._field_defaults
    request = {
        "most_gpus" if name == "max_gpus" else name: value
        for name, value in spec._replace(env=None)._asdict().items()
        if name not in defaults or (value != defaults[name] and value != [])
    }
    environment = os.environ if spec.environment is None else spec.environment
    return request | {
        # The token makes it safe to ask again, if the server dies before it can answer.
        "token": os.urandom(16).hex(),
        "folder": folder,
        "environment": {**environment, **(spec.env or {})},
        "umask": _current_umask(),
    }


def check_programs(spec: JobSpec) -> None:
    """Refuse a program that cannot be run, if the job is to have this folder and this PATH."""
    if spec.folder is None and spec.environment is None and "PATH" not in (spec.env or ()):
        # In a sweep, each task may have another program.
        programs = [*spec.on_exit[:1], *([] if "{" in spec.command[0] else spec.command[:1])]
        for program in programs:
            _check_runnable(program)


def optional_fields(request: dict[str, Any]) -> dict[str, object]:
    """Return what is added to a request without the user's asking for it this time."""
    extras = {
        "scripts": fingerprints(request["command"], request["folder"]),
        "hook": _standing_hook(),
    }
    return {name: value for name, value in extras.items() if value}


def _standing_hook() -> str | None:
    """Return the program that the user wants told of their jobs' ends, stops and deadlines."""
    default = os.path.join(settings_folder(), "hook")
    hook = os.environ.get("GIVEWAY_HOOK", default if os.path.exists(default) else "")
    if not hook:
        return None
    if not (os.path.isfile(hook) and os.access(hook, os.X_OK)):
        raise UserError(
            f"your hook {hook} is not an executable file. Mend that, or set GIVEWAY_HOOK to ''."
        )
    return os.path.abspath(hook)


def current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise UserError("the current folder no longer exists. Change to one that does.") from None


def _current_umask() -> int:
    umask = os.umask(0o077)  # The only way to read it is to set it.
    os.umask(umask)
    return umask


def _is_runnable(name: str) -> bool:
    """This does what `shutil.which` does, without the milliseconds of importing shutil."""
    paths = [name] if "/" in name else [os.path.join(each, name) for each in os.get_exec_path()]
    return any(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths)


def _check_runnable(name: str) -> None:
    """Refuse a misspelt command now, and not after hours in the queue."""
    if _is_runnable(name):
        return
    if "/" in name and os.path.exists(name):
        raise UserError(
            f"cannot run {name}: it is not an executable file. Try chmod +x.", NOT_EXECUTABLE
        )
    if os.path.isfile(name):
        advice = f"Write ./{name}, or put its interpreter before it."
    elif " " in name:
        advice = "Leave out the quotes, or write: -- sh -c '...'"
    else:
        advice = "Check its spelling and your PATH."
    raise UserError(f"command not found: {name}. {advice}", NOT_FOUND)
