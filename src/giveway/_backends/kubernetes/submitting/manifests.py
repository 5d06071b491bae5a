"""This module writes the objects of a job: a Job for each task, and a Service for each gang."""

import io
import json
import posixpath
import re
import secrets
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.submitting.checks import tasks_of
from giveway._backends.kubernetes.submitting.gpus import gpu_keys, wants_a_part
from giveway._backends.kubernetes.submitting.pod import (
    Run,
    add_claim,
    common_pod,
    lasting_folders,
    pod_of,
)
from giveway._backends.kubernetes.submitting.pod_template import Document, PodTemplate
from giveway._backends.kubernetes.submitting.sizing import Size
from giveway._kube.objects.batch import JOB_NAME
from giveway._kube.translate import steering
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.share_keys import SHARING_KEYS
from giveway._kube.translate.shares.claims import CLAIM_NAME, template_for
from giveway._model.job import Checkpointing
from giveway._protocol.command.placeholders import (
    fill,
    tells_tasks_apart,
    values_of_task,
    variable_for,
)
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import quoted

_LONGEST_STEM = 40
"""A host's name has 63 characters, and has to hold a task's number and a pod's index too."""
_NAME_LETTERS = "bcdfghjkmnpqrstvwxz"
_RANDOM_LETTERS = 6
_AT_ONCE_WITHOUT_RESOURCES = 64
_BOOLEANS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class Objects(NamedTuple):
    """These are the objects of a single job, or of one task."""

    job: Document
    service: Document | None

    @property
    def name(self) -> str:
        return str(self.job["metadata"]["name"])


class Manifests:
    """These are the objects of one submission, under a name that is new."""

    def __init__(
        self,
        spec: JobSpec,
        template: PodTemplate,
        size: Size,
        *,
        namespace: str,
        user: str | None,
        names_class: bool = True,
    ) -> None:
        """Without `names_class`, the pods do not name their tier's PriorityClass."""
        self.name = _new_name(spec)
        self.namespace = namespace
        self.size = size
        self.tasks = tasks_of(spec)
        self._spec = spec
        self._template = template
        self._user = user
        self._pod = common_pod(spec, template, size)
        self.claim_template: Document | None = None
        """It has no owner, since all of the namespace's jobs with such GPUs use it."""
        if size.choices:
            self.claim_template = template_for(size.choices, size.gpus, namespace)
            add_claim(self._pod, CLAIM_NAME, self.claim_template["metadata"]["name"])
        self._keys = self._common_keys()
        self.added_class: str | None = None
        # Without its class, kube-scheduler would preempt a pod whatever its tier is.
        tier = self._keys.get(f"{PREFIX}tier", "")
        may_have_class = names_class and re.fullmatch("[a-z0-9-]*[a-z0-9]", tier)
        if may_have_class and "priorityClassName" not in self._pod:
            self.added_class = self._pod["priorityClassName"] = f"giveway-{tier}"

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}"

    def __iter__(self) -> Iterator[Objects]:
        return map(self._objects_of, self.tasks or [None])

    def warnings(self) -> Iterator[str]:
        folder = self._checkpoint_folder(self.tasks.first if self.tasks else None)
        lasting = lasting_folders(self._pod)
        if folder is None:
            if Checkpointing.parse(self._spec.checkpoint) != Checkpointing():
                yield "the job has no checkpoint folder that outlasts its pods. Add --volume CLAIM."
        elif not any(posixpath.commonpath([folder, each]) == each for each in lasting):
            yield f"{quoted(folder)} is on no claim, so it may be lost with the pod. Add --volume."

    def as_yaml(self) -> str:
        yaml = YAML(typ="safe", pure=True)
        yaml.Representer = _Representer
        yaml.default_flow_style = False
        yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
        yaml.width = 1 << 20
        text = io.StringIO()
        documents = [self.claim_template, *(each for objects in self for each in objects)]
        yaml.dump_all(filter(None, documents), text)
        return text.getvalue()

    def _common_keys(self) -> dict[str, str]:
        spec = self._spec
        is_bounded = self.size.gpus or spec.cpu or not self.tasks
        at_once = spec.at_once or (None if is_bounded else _AT_ONCE_WITHOUT_RESOURCES)
        # As on one machine, a tier's share is only for a job that does not say how many GPUs.
        defaults = {"at-limit": steering.END, "at-reclaim": steering.END}
        of_template = self._template.keys | self._template.other_keys
        if (
            spec.gpus == 1
            and not wants_a_part(spec)
            and of_template.keys().isdisjoint(SHARING_KEYS)
        ):
            defaults["shared-gpus"] = "false"
        stated = {
            "name": spec.name,
            "user": self._user,
            "team": spec.team,
            "tier": spec.tier,
            "gang": self.size.pods > 1 and "true",
            "checkpoint": spec.checkpoint != "never" and str(Checkpointing.parse(spec.checkpoint)),
            "named-checkpoint-dir": spec.checkpoint_dir and "true",
            "grace": _duration(spec.grace),
            "time-limit": _duration(spec.time_limit),
            "at-limit": spec.requeue_at_limit and steering.REQUEUE_AT_LIMIT,
            "at-preemption": not spec.requeue and steering.END,
            "deadline": spec.deadline and steering.date_text(spec.deadline),
            "escalate": spec.escalate,
            "serving": spec.serving and "true",
            "after": steering.awaited_text(spec.after),
            "after-any": steering.awaited_text(spec.after_any),
            "begin": spec.begin and steering.date_text(spec.begin),
            "tasks": self.tasks,
            "at-once": at_once,
        }
        return (
            {PREFIX + key: value for key, value in defaults.items()}
            | self._template.keys
            | gpu_keys(spec)
            | {PREFIX + key: str(value) for key, value in stated.items() if value}
        )

    def _objects_of(self, task: int | None) -> Objects:
        name = self.name if task is None else f"{self.name}-{task}"
        metadata: Document = {"name": name, "namespace": self.namespace}
        keys = dict(self._keys)
        if task is not None:
            metadata["labels"] = {steering.SWEEP: self.name, steering.TASK: str(task)}
        if values := self._values(task):
            keys[f"{PREFIX}values"] = json.dumps(values)
        template = {"metadata": self._template.metadata} if self._template.metadata else {}
        template["spec"] = pod_of(self._pod, self._run_of(name, task), self._spec, self.size)
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata | {"annotations": keys},
            "spec": self._job_spec() | {"template": template},
        }
        if self.size.pods == 1:
            return Objects(job, None)
        # The pods have to find each other before any of them is ready.
        headless = {"clusterIP": "None", "publishNotReadyAddresses": True}
        service = {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata,
            "spec": headless | {"selector": {JOB_NAME: name}},
        }
        return Objects(job, service)

    def _job_spec(self) -> Document:
        pods = self.size.pods
        retries = self._spec.retries
        fields: Document = {"backoffLimit": retries}
        if pods > 1:
            if retries:
                # One failure brings down all of a gang's pods, and must use only one retry.
                fields = {"backoffLimitPerIndex": retries, "maxFailedIndexes": 0}
            fields |= {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
        if not self._spec.requeue:
            return fields  # Nor is it to come back from another's eviction, as in a drain.
        eviction = {"type": "DisruptionTarget", "status": "True"}
        rules = [{"action": "Ignore", "onPodConditions": [eviction]}]
        return fields | {"podFailurePolicy": {"rules": rules}}

    def _run_of(self, job_name: str, task: int | None) -> Run:
        command = self._spec.command
        variables = {"GIVEWAY_JOB_ID": self.id if task is None else f"{self.id}.{task}"}
        if folder := self._checkpoint_folder(task):
            variables["GIVEWAY_CHECKPOINT_DIR"] = folder
        if task is not None:
            values = self._values(task)
            command = [fill(word, {"task": str(task)} | values) for word in command]
            variables["GIVEWAY_TASK"] = str(task)
            variables |= {variable_for(name): value for name, value in values.items()}
        return Run(job_name, command, variables)

    def _values(self, task: int | None) -> dict[str, str]:
        return {} if task is None else values_of_task(self._spec.each, task)

    def _checkpoint_folder(self, task: int | None) -> str | None:
        lasting = lasting_folders(self._pod)
        pattern = self._spec.checkpoint_dir
        if not lasting and not pattern:
            return None
        pattern = pattern or "giveway/{job}"
        if not (lasting or posixpath.isabs(pattern)):
            raise UserError("a relative --checkpoint-dir is on the job's volume. Add --volume.")
        values = self._values(task)
        name = self._spec.name or posixpath.basename(self._spec.command[0])
        own = {"id": self.name, "job": self.name, "name": name}
        if task is not None:
            own |= {"id": f"{self.name}.{task}", "task": str(task)}
            if not tells_tasks_apart(pattern, list(values)):
                pattern += f"/{task}"
        path = fill(pattern, own | {"user": self._user or self.namespace} | values)
        return posixpath.normpath(posixpath.join(lasting[0] if lasting else "/", path))


def _duration(seconds: float | None) -> str | None:
    return None if seconds is None else steering.duration_text(seconds)


def _new_name(spec: JobSpec) -> str:
    """Return a name that suits a Service, after the job's name or else its script's."""
    plain = unicodedata.normalize("NFKD", spec.name or _script_of(spec.command))
    words = re.findall("[a-z0-9]+", plain.encode("ascii", "ignore").decode().lower())
    if not words or words[0][0].isdigit():
        words.insert(0, "job")
    stem = "-".join(words)[:_LONGEST_STEM].rstrip("-")
    return f"{stem}-{''.join(secrets.choice(_NAME_LETTERS) for _ in range(_RANDOM_LETTERS))}"


def _script_of(command: Sequence[str]) -> str:
    scripts = (word for word in command if re.fullmatch(r"\S+\.(py|sh)", word))
    return posixpath.splitext(posixpath.basename(next(scripts, command[0])))[0]


class _Representer(SafeRepresenter):
    """This writes no aliases, and quotes what kubectl's older YAML would not read as text."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z/][\w./-]*", text, re.ASCII)
        style = None if is_word and text.lower() not in _BOOLEANS else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.text)
