"""This module runs Slurm's commands, never through a shell, and names the cause of a failure."""

import os
import re
import subprocess
from collections.abc import Mapping

from giveway._protocol.errors import NOT_ALLOWED, TRY_AGAIN, UserError
from giveway._protocol.quoting import one_line, with_full_stop

_SUBMITTERS = ("sbatch", "srun", "salloc")
"""These pass their environment on to a job, so they get it as it is."""
_DEFAULT_OPTIONS = ("SQUEUE_", "SACCT_", "SINFO_", "SCANCEL_", "SCONTROL_")
"""A user's variables with these prefixes would filter the answers, or change their form."""
_FIXED_FORMS = {
    "SLURM_TIME_FORMAT": "%s",
    # Local time is ambiguous for an hour each year.
    "TZ": "UTC0",
    # By default, a long list of an array's tasks is cut short.
    "SLURM_BITSTR_LEN": "0",
}


class SlurmError(UserError):
    """One of Slurm's commands failed."""

    said: str
    """This is what the command itself printed."""

    def __init__(self, message: str, exit_code: int = 2, *, said: str = "") -> None:
        super().__init__(message, exit_code)
        self.said = said


class MissingCommandError(SlurmError):
    """The command is not installed."""


class UnreachableError(SlurmError):
    """The controller or slurmdbd did not answer. A change may have been made all the same."""


class RefusedError(SlurmError):
    """This user lacks the right."""


class UnknownJobError(SlurmError):
    """The controller has no job with that id. It forgets a job some minutes after its end."""


class NoAccountingError(SlurmError):
    """The cluster keeps no history, or none of GPUs."""


_CAUSES: list[tuple[str, type[SlurmError], int, str]] = [
    (
        "accounting storage is disabled|not running a supported accounting_storage",
        NoAccountingError,
        2,
        "This needs slurmdbd, and AccountingStorageType=accounting_storage/slurmdbd in slurm.conf.",
    ),
    (
        "could not establish a configuration source|unable to process configuration file",
        SlurmError,
        2,
        "Run this on a machine of the cluster, or set SLURM_CONF to its slurm.conf.",
    ),
    (
        "munge|authentication error|invalid authentication credential",
        UnreachableError,
        TRY_AGAIN,
        "Check that munged runs here, with the cluster's key.",
    ),
    (
        "problem talking to the database|persist(ent)?.conn|unable to connect to database",
        UnreachableError,
        TRY_AGAIN,
        "Check that slurmdbd runs.",
    ),
    (
        "unable to contact slurm controller|socket timed out|connection refused|in standby mode"
        "|zero bytes were transmitted|communication connection failure|rate limit exceeded",
        UnreachableError,
        TRY_AGAIN,
        "'scontrol ping' tells whether the controller is up.",
    ),
    (
        "permission denied|access denied|invalid user id|not authorized",
        RefusedError,
        NOT_ALLOWED,
        "",
    ),
    ("invalid job id", UnknownJobError, 2, ""),
]


class Commands:
    """Commands runs the commands of one cluster: the one that its environment names."""

    environment: Mapping[str, str]

    def __init__(self, environment: Mapping[str, str] | None = None, timeout: float = 60) -> None:
        self.environment = os.environ if environment is None else environment
        self._timeout = timeout

    def run(self, *words: str, input: str | None = None, timeout: float | None = None) -> str:
        """Return what a command prints. Raises SlurmError if it fails."""
        return self.call(*words, input=input, timeout=timeout).stdout

    def call(
        self,
        *words: str,
        input: str | None = None,
        timeout: float | None = None,
        folder: str | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command, for a caller that wants its warnings too. Raises SlurmError."""
        program = words[0]
        timeout = timeout or self._timeout
        try:
            # As text, a carriage return in a job's name would become a new line.
            done = subprocess.run(
                words,
                input=os.fsencode(input or ""),
                capture_output=True,
                env=self._environment_of(program),
                timeout=timeout,
                cwd=folder,
            )
        except FileNotFoundError:
            raise missing_command(program) from None
        except subprocess.TimeoutExpired:
            raise UnreachableError(
                f"Slurm did not answer {program} within {timeout:g} s.", TRY_AGAIN
            ) from None
        except (OSError, ValueError) as error:
            raise SlurmError(with_full_stop(f"{program} could not be run: {error}")) from None
        printed = done.stdout.decode(errors="replace")
        warnings = done.stderr.decode(errors="replace")
        if done.returncode:
            # scontrol and sacctmgr print some of their errors on standard output.
            said = warnings.strip() or printed[-1000:].strip()
            raise error_of(program, said or f"its exit status was {done.returncode}")
        return subprocess.CompletedProcess(words, 0, printed, warnings)

    def _environment_of(self, program: str) -> Mapping[str, str]:
        if program in _SUBMITTERS:
            return self.environment
        kept = {
            name: value
            for name, value in self.environment.items()
            if not name.startswith(_DEFAULT_OPTIONS)
        }
        return kept | _FIXED_FORMS


def missing_command(program: str) -> MissingCommandError:
    return MissingCommandError(
        f"Slurm's command {program} is not on PATH. Run this on a machine of the cluster, "
        "such as a login node."
    )


def error_of(program: str, said: str) -> SlurmError:
    """Return the error that a command's complaint stands for."""
    lines = (re.sub(rf"^({program}: )?(error: |fatal: )?", "", line) for line in said.splitlines())
    complaint = "; ".join(dict.fromkeys(filter(None, map(str.strip, lines))))
    message = with_full_stop(one_line(f"{program} failed: {complaint}"))
    for pattern, kind, exit_code, advice in _CAUSES:
        if re.search(pattern, said, re.IGNORECASE):
            return kind(f"{message} {advice}".rstrip(), exit_code, said=said)
    return SlurmError(message, said=said)
