"""This module writes the pod of a job: the user's template, with the options laid over it."""

import contextlib
import copy
import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.submitting.pod_template import Document, PodTemplate
from giveway._backends.kubernetes.submitting.sizing import Size
from giveway._kube.objects.batch import COMPLETION_INDEX
from giveway._kube.objects.quantity import thousandths
from giveway._kube.translate.devices import is_gpu
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME
from giveway._protocol.errors import UserError

_NOTICE_FOLDER = "/etc/giveway"
_SHARED_MEMORY = "/dev/shm"
_RENDEZVOUS_PORT = "29500"
_USUAL_TERMINATION_GRACE = 30
_LASTING_VOLUMES = ("persistentVolumeClaim", "nfs")


class Run(NamedTuple):
    """A Run is what one Job executes, with every placeholder filled."""

    job_name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    """Those of Giveway's own that tell this Job from another."""


def common_pod(spec: JobSpec, template: PodTemplate, size: Size) -> Document:
    """Return the pod's spec as far as all of a sweep's tasks share it."""
    pod = copy.deepcopy(template.spec)
    pod |= {"schedulerName": SCHEDULER_NAME, "restartPolicy": "Never"}
    pod["containers"] = pod.get("containers") or [{}]
    container = pod["containers"][0]
    container.setdefault("name", "main")
    if spec.image:
        container["image"] = spec.image
    if not container.get("image"):
        raise UserError("a job on Kubernetes needs an image. Add --image, or a pod template's.")
    # Process 1 ignores a SIGTERM that it has no handler for, and would hold its GPUs until killed.
    if len(pod["containers"]) == 1 and not (pod.get("hostPID") or pod.get("initContainers")):
        pod.setdefault("shareProcessNamespace", True)
    if spec.grace and spec.grace > _USUAL_TERMINATION_GRACE:
        pod.setdefault("terminationGracePeriodSeconds", math.ceil(spec.grace))
    _add_resources(container, spec, size)
    _add_volumes(pod, spec)
    return pod


def add_claim(pod: Document, name: str, template: str) -> None:
    """Give the command's container a claim of its own, from a ResourceClaimTemplate."""
    entry = {"name": name, "resourceClaimTemplateName": template}
    pod.setdefault("resourceClaims", []).append(entry)
    pod["containers"][0]["resources"].setdefault("claims", []).append({"name": name})


def pod_of(common: Document, run: Run, spec: JobSpec, size: Size) -> Document:
    """Return the pod's spec for one Job."""
    pod = copy.deepcopy(common)
    container = pod["containers"][0]
    container["command"] = [_literal(word) for word in run.command]
    if size.pods > 1:
        pod["subdomain"] = run.job_name

    own = _entries(run.variables) | _own_variables(size)
    of_template = {entry["name"]: entry for entry in container.get("env", ())}
    if taken := [name for name in of_template if name in own or name == "GIVEWAY_CHECKPOINT_DIR"]:
        raise UserError(f"the pod template sets {taken[0]}, which is Giveway's. Leave it out.")
    chosen = of_template | _entries(spec.env or {})
    defaults = _entries({"PYTHONUNBUFFERED": "1"}) | _launcher_variables(run.job_name, size)
    # Giveway's come first, so that the template's values can refer to them.
    unchosen = {name: entry for name, entry in defaults.items() if name not in chosen}
    container["env"] = list((own | unchosen | chosen).values())
    return pod


def lasting_folders(pod: Document) -> list[str]:
    """Return where the command can write files that outlast its pod. `--volume` comes first."""
    lasting = {
        volume["name"]
        for volume in pod["volumes"]
        for kind in _LASTING_VOLUMES
        if isinstance(volume.get(kind), dict) and not volume[kind].get("readOnly")
    }
    return [
        posixpath.normpath(mount["mountPath"])
        for mount in pod["containers"][0]["volumeMounts"]
        if mount["name"] in lasting and not mount.get("readOnly")
    ]


def _literal(text: str) -> str:
    """Keep the kubelet from expanding `$(NAME)`, and from turning `$$` into `$`."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _entries(variables: Mapping[str, str]) -> dict[str, Document]:
    return {name: {"name": name, "value": _literal(value)} for name, value in variables.items()}


def _annotation(key: str) -> Document:
    return {"fieldRef": {"fieldPath": f"metadata.annotations['{key}']"}}


def _entry_from(name: str, annotation: str) -> dict[str, Document]:
    return {name: {"name": name, "valueFrom": _annotation(annotation)}}


def _own_variables(size: Size) -> dict[str, Document]:
    values = {
        "GIVEWAY_GPUS": str(size.gpus),
        "GIVEWAY_NODES": str(size.pods),
        "GIVEWAY_NOTICE_FILE": f"{_NOTICE_FOLDER}/notice",
    }
    rank = _entries({"GIVEWAY_NODE_RANK": "0"})
    if size.pods > 1:
        rank = _entry_from("GIVEWAY_NODE_RANK", COMPLETION_INDEX)
    return _entries(values) | rank | _entry_from("GIVEWAY_ATTEMPT", f"{PREFIX}attempt")


def _launcher_variables(job_name: str, size: Size) -> dict[str, Document]:
    """Return what torchrun needs to meet. It takes PET_NAME as the default of its `--name`."""
    values = {"PET_NPROC_PER_NODE": str(size.gpus)} if size.gpus else {}
    if not size.gpus:
        # Images of CUDA set this to all, and a pod that asks for no GPU would see others' cards.
        values["NVIDIA_VISIBLE_DEVICES"] = "void"
    if size.pods == 1:
        return _entries(values)
    # An Indexed Job names its pods' hosts so, and its Service gives those names addresses.
    first_pod = f"{job_name}-0.{job_name}"
    values |= {"PET_NNODES": str(size.pods)}
    values |= dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), first_pod)
    values |= dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), _RENDEZVOUS_PORT)
    return _entries(values) | _entry_from("PET_NODE_RANK", COMPLETION_INDEX)


def _add_resources(container: Document, spec: JobSpec, size: Size) -> None:
    resources = container.get("resources", {})
    limits = resources.get("limits", {})
    requests = resources.get("requests", {})
    for name in filter(is_gpu, [*requests, *limits]):
        requests.pop(name, None)  # It defaults to the limit, and may be nothing else.
        limits.pop(name, None)
    if size.gpus and size.resource:
        limits[size.resource] = size.gpus
    for name, amount, unit in (("cpu", spec.cpu, "m"), ("memory", spec.memory, "Mi")):
        if amount:
            requests[name] = f"{amount}{unit}"
            # The API server refuses a request above its limit, and names a limit that is wrong.
            with contextlib.suppress(ValueError):
                if name in limits and thousandths(limits[name]) < thousandths(requests[name]):
                    limits[name] = requests[name]
    resources |= {"limits": limits, "requests": requests}
    container["resources"] = {key: value for key, value in resources.items() if value}


def _add_volumes(pod: Document, spec: JobSpec) -> None:
    container = pod["containers"][0]
    volumes = pod.setdefault("volumes", [])
    mounts: list[Document] = []
    for claim, path, is_read_only in spec.volumes:
        # A kubelet cannot start a pod that has one claim as two volumes.
        names = (
            volume["name"]
            for volume in volumes
            if volume.get("persistentVolumeClaim", {}).get("claimName") == claim
        )
        if (name := next(names, None)) is None:
            name = f"giveway-claim-{len(mounts) + 1}"
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim}})
        mounts.append(
            {"name": name, "mountPath": path} | ({"readOnly": True} if is_read_only else {})
        )
    mounts += container.get("volumeMounts", ())

    # The runtime's 64 MiB are too little for NCCL, and for a DataLoader's workers.
    shared_memory = {"name": "giveway-shm", "emptyDir": {"medium": "Memory"}}
    wanted = {_NOTICE_FOLDER: _notice_volume()}
    if not pod.get("hostIPC"):
        wanted[_SHARED_MEMORY] = shared_memory
    taken = {posixpath.normpath(mount["mountPath"]) for mount in mounts}
    for path, volume in wanted.items():
        if path not in taken:
            volumes.append(volume)
            mounts.append({"name": volume["name"], "mountPath": path})
    container["volumeMounts"] = mounts


def _notice_volume() -> Document:
    """Return the files by which a pod hears of notice, and reports its saves."""
    files = [{"path": name} | _annotation(PREFIX + name) for name in ("notice", "report-to")]
    token = {"path": "token", "audience": SCHEDULER_NAME}
    sources = [{"serviceAccountToken": token}, {"downwardAPI": {"items": files}}]
    return {"name": "giveway-notice", "projected": {"sources": sources}}
