"""`giveway examples` writes out the examples and the deployment files that come with Giveway."""

import contextlib
import os
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

import giveway
from giveway._cli.printing.output import plain
from giveway._protocol.errors import UserError
from giveway._protocol.units import count_of

EXAMPLES = ["giveway examples", "giveway examples ~/giveway"]

_SOURCE_FOLDERS = ("examples", "deploy")
"""The repository's folders whose contents are written, both at the top of the user's folder."""

_CONTENTS = """\
  jobs.csv, nodes.csv, policy.yaml   an invented history, its nodes and a policy, to replay
  tuning/                            another history, and a policy that is wrong for it, to tune
  audit/                             an invented cluster and a scrape of its GPUs, to audit
  audit-slurm/                       the same for an invented Slurm cluster, with its history
  train_*.py                         training scripts that save on notice, and resume
  tune_optuna.py                     an Optuna study whose trials are jobs
  kubernetes/                        Jobs to submit to a cluster
  systemd/                           units for a shared machine and for Slurm, and a starter policy
  helm/giveway/                      the Helm chart
  monitoring/                        Prometheus alerts and a Grafana dashboard"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "It never overwrites a file. If one is there and differs, it writes nothing."
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("giveway-examples"),
        metavar="FOLDER",
        help="where to write them (default: giveway-examples)",
    )


def main(arguments: Namespace) -> int:
    folder: Path = arguments.folder
    files = {folder / name: content for name, content in _bundled_files().items()}
    missing = {path: content for path, content in files.items() if not os.path.lexists(path)}
    changed = [path for path in files if path not in missing and not _holds(path, files[path])]
    if changed:
        raise UserError(_refusal(changed))
    _write_all_or_none(missing)

    if not missing:
        print(plain(f"All {len(files)} files are already in {folder}:"))
    elif len(missing) < len(files):
        written = count_of(len(missing), "file")
        print(plain(f"Wrote {written} to {folder}, which already had the others:"))
    else:
        print(plain(f"Wrote {len(files)} files to {folder}:"))
    print(f"{_CONTENTS}\n\nTry this next:")
    print(plain(f"  cd {shlex.quote(str(folder))}"))
    print("  giveway simulate jobs.csv --nodes nodes.csv --policy policy.yaml")
    return 0


def _bundled_files() -> dict[Path, bytes]:
    """Return each file's content, by its path within the user's folder."""
    package = Path(giveway.__file__).parent
    root = package / "_bundled"  # pyproject.toml has the wheel built so.
    if not root.is_dir():
        root = package.parent.parent  # An editable install runs from the checkout.
    files = {}
    for name in _SOURCE_FOLDERS:
        source = root / name
        if not source.is_dir():
            raise UserError("this installation lacks the examples. Install Giveway again.")
        for path in sorted(source.rglob("*")):
            # pip compiles the example scripts as it installs them.
            if path.is_file() and path.parent.name != "__pycache__":
                files[path.relative_to(source)] = path.read_bytes()
    return files


def _holds(path: Path, content: bytes) -> bool:
    """Return whether `path` is a file with just this content."""
    try:
        is_same_size = path.is_file() and path.stat().st_size == len(content)
        return is_same_size and path.read_bytes() == content
    except OSError as error:
        raise UserError(
            plain(f"cannot read {path}: {error.strerror}. Name another folder.")
        ) from None


def _refusal(changed: list[Path]) -> str:
    if len(changed) == 1:
        problem = f"{changed[0]} is already there and differs"
        remedy = "Move it away"
    else:
        others = count_of(len(changed) - 1, "other file")
        problem = f"{changed[0]} and {others} are already there and differ"
        remedy = "Move them away"
    return plain(f"{problem}, so nothing was written. {remedy}, or name another folder.")


def _write_all_or_none(files: dict[Path, bytes]) -> None:
    """Create the files and their folders. If that fails, remove whatever was created."""
    with contextlib.ExitStack() as undo:
        for path, content in files.items():
            try:
                for folder in reversed(path.parents):
                    if not os.path.lexists(folder):
                        folder.mkdir()
                        undo.callback(folder.rmdir)
                with path.open("xb") as file:
                    undo.callback(path.unlink)
                    file.write(content)
            except OSError as error:
                problem = f"cannot write {path}: {error.strerror}"
                raise UserError(
                    plain(f"{problem}. Nothing was written. Name another folder.")
                ) from None
        undo.pop_all()
