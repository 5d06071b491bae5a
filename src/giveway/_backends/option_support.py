"""This module says which options of `run` each backend takes, and refuses the others by name.

A backend has one entry in `PLACES`, and one in `_REFUSED`.
"""

from collections.abc import Mapping

from giveway._backends.job_spec import JobSpec
from giveway._protocol.errors import UserError

LOCAL = "local"
KUBERNETES = "kubernetes"
SLURM = "slurm"

PLACES = {LOCAL: "this machine", KUBERNETES: "Kubernetes", SLURM: "Slurm"}
"""Each backend's name, and what a message calls it. Its flag is `--NAME`."""

_FOR_A_CLUSTER = "Add --kubernetes"
_FOR_A_PART = "Ask for whole GPUs, or for a MIG slice with --mig"

_REFUSED: Mapping[str, Mapping[str, tuple[str, str]]] = {
    LOCAL: {
        "image": ("--image", _FOR_A_CLUSTER),
        "nodes": ("--nodes", f"{_FOR_A_CLUSTER} or --slurm"),
        "volumes": ("--volume", _FOR_A_CLUSTER),
        "pod_template": ("--pod-template", _FOR_A_CLUSTER),
        "job_namespace": ("--job-namespace", _FOR_A_CLUSTER),
    },
    KUBERNETES: {
        "sbatch": ("--sbatch", "Give its options as flags, and put the script in the image"),
        "interactive": ("-it", "Run 'sleep infinity', and enter its pod with 'kubectl exec -it'"),
        "max_gpus": ("a range in --gpus", "A Job's pods keep their size, so give one number"),
        "output": ("--output", "Read it with 'giveway logs', or have the command write a file"),
        "error_output": ("a file for standard error", "Read it with 'giveway logs'"),
        "on_exit": ("--on-exit", "Submit that command as another job, with --after-any"),
        "folder": ("a folder of this machine", "Set workingDir in a pod template"),
        "variables": ("a variable with placeholders", "Give its value with --env"),
        "environment": ("this machine's environment", "Name each variable with --env"),
    },
    SLURM: {
        "image": ("--image", "Start the container from the command, as with 'apptainer exec'"),
        "volumes": ("--volume", "A job sees the file systems of its nodes"),
        "pod_template": ("--pod-template", "Put what no option says in a script, for --sbatch"),
        "job_namespace": ("--job-namespace", _FOR_A_CLUSTER),
        "max_gpus": ("a range in --gpus", "A job keeps its size, so give one number"),
        "gpu_share": ("a share in --gpus", _FOR_A_PART),
        "gpu_memory": ("--gpu-memory", _FOR_A_PART),
        "isolated": ("--isolated", "Name the slice's profile with --mig"),
        "deadline": ("--deadline", "Slurm gives such a job no priority, and removes it if late"),
        "escalate": ("--escalate", "Raise the tier with 'giveway update --tier'"),
        "serving": ("--serving", "Give it a tier that is not preempted, and a long --time-limit"),
        "error_output": ("a file for standard error", "Read it with 'giveway logs'"),
        "variables": ("a variable with placeholders", "Give its value with --env"),
    },
}
"""For each backend, the fields of a JobSpec that it refuses: how each is typed, and the advice."""


def refuse_unsupported(backend: str, spec: JobSpec) -> None:
    for field in _REFUSED[backend]:
        if getattr(spec, field) not in (spec._field_defaults[field], []):
            raise refusal_of_field(backend, field)


def refusal_of_field(backend: str, field: str) -> UserError:
    return unsupported(backend, *_REFUSED[backend][field])


def unsupported(backend: str, option: str, advice: str) -> UserError:
    return UserError(f"{option} does not work on {PLACES[backend]}. {advice}.")
