"""A JobSpec is what a user asks for when submitting a job, to any backend."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

DEFAULT_SIGNAL = 15
"""SIGTERM."""


class Volume(NamedTuple):
    """A Volume is a PersistentVolumeClaim, with the path at which a job sees it."""

    claim: str
    path: str
    is_read_only: bool = False


class JobSpec(NamedTuple):
    """A JobSpec is a command and what it needs. The scheduler checks the values.

    It is not a dataclass, because importing that module would slow `giveway run` down.
    """

    command: Sequence[str]
    folder: str | None = None
    """Where the command runs. On one machine, None means the current folder."""
    environment: Mapping[str, str] | None = None
    """On one machine, None means this process's."""
    name: str | None = None
    team: str | None = None
    tier: str | None = None

    gpus: int | None = None
    """How many GPUs it needs, or an elastic job's minimum. None means one."""
    max_gpus: int | None = None
    """An elastic job's maximum."""
    gpu_share: int | None = None
    """The thousandths of each GPU that it needs, if it does not need them whole."""
    gpu_memory: int = 0
    """The MiB of GPU memory that it needs, if it asks for a share in that way."""
    gpu_models: Sequence[str] = ()
    isolated: bool = False
    """Whether `gpu_memory` is to be a MIG slice, and not a time-slice."""
    mig: str | None = None
    """The profile of the MIG slice that it needs."""
    cpu: int = 0
    """In thousandths of a CPU."""
    memory: int = 0
    """In MiB."""

    checkpoint: str = "never"
    signal: int | None = DEFAULT_SIGNAL
    """What a job that saves on notice is sent with its notice. With None, it is sent nothing."""
    grace: float | None = None
    time_limit: float | None = None
    deadline: float | None = None
    """The Unix time by which it should have ended."""
    escalate: str | None = None
    """The tier to which it is promoted if its deadline requires."""
    interactive: bool = False
    requeue: bool = True
    serving: bool = False

    array: str | None = None
    """A sweep's task numbers, as in "1-40"."""
    each: Sequence[tuple[str, Sequence[str]]] = ()
    """Names with their values. A sweep has a task for each combination of those."""
    at_once: int | None = None
    after: Sequence[str] = ()
    after_any: Sequence[str] = ()
    begin: float | None = None
    """The Unix time before which it does not join the queue."""
    retries: int = 0
    requeue_at_limit: bool = False

    checkpoint_dir: str | None = None
    """This, the two files and `variables` may have placeholders, such as {id}."""
    output: str | None = None
    error_output: str | None = None
    """A file that takes standard error in place of `output`."""
    variables: Mapping[str, str] | None = None
    """What to add to its environment."""
    env: Mapping[str, str] | None = None
    """Variables that it gets just as they are written, whatever braces they have."""
    on_exit: Sequence[str] = ()
    """A command to run when it has ended."""
    sbatch: bool = False
    """Whether the command is a Slurm script, whose #SBATCH lines have yet to be read."""

    image: str | None = None
    nodes: int | None = None
    """Over how many nodes its GPUs are divided. None means as few as will do."""
    volumes: Sequence[Volume] = ()
    pod_template: str | None = None
    """The file of a pod that has what the other fields do not say."""
    job_namespace: str | None = None
    """None means that of the kubeconfig's context."""
