"""This module reads a pod template: the file that has what the options of `run` do not say.

Only the fields that Giveway adds to are checked here. The API server checks all the others.
"""

import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from ruamel.yaml.error import YAMLError

from giveway._backends.job_options import parse_namespace
from giveway._kube.translate.keys import PREFIX, SCHEDULER_NAME
from giveway._policy.bounded_yaml import YamlLimitError, advice_on_syntax, load_yaml
from giveway._protocol.errors import UserError
from giveway._protocol.quoting import one_line, quoted
from giveway._text import decode_text

VARIABLE = "GIVEWAY_POD_TEMPLATE"

Document = dict[str, Any]

_MAX_FILE_BYTES = 256 << 10
_EXAMPLE = "Write a Pod, or only its spec, as in: spec: {nodeSelector: {pool: gpu}}"
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_FIXED = {"schedulerName": SCHEDULER_NAME, "restartPolicy": "Never"}


class PodTemplate(NamedTuple):
    """A PodTemplate is a user's pod. Its first container is the one that runs the command."""

    metadata: Document
    """Its labels and annotations, but for Giveway's keys."""
    spec: Document
    keys: dict[str, str]
    """Giveway's keys. They move to the Job, where options and later changes can replace them."""
    namespace: str | None = None

    @property
    def other_keys(self) -> dict[str, str]:
        """Its labels and annotations together, but for Giveway's keys."""
        return {**self.metadata.get("labels", {}), **self.metadata.get("annotations", {})}

    def without(self, names: Collection[str]) -> "PodTemplate":
        """Return it without some labels and annotations."""

        def rest(keys: dict[str, str]) -> dict[str, str]:
            return {key: value for key, value in keys.items() if key not in names}

        metadata = {section: rest(keys) for section, keys in self.metadata.items()}
        return self._replace(metadata=metadata, keys=rest(self.keys))

    @property
    def container(self) -> Document:
        first: Document = (self.spec.get("containers") or [{}])[0]
        return first

    @property
    def claims(self) -> list[str]:
        """The names of the PersistentVolumeClaims among its volumes."""
        sources = (each.get("persistentVolumeClaim", {}) for each in self.spec.get("volumes", ()))
        names = (str(source.get("claimName", "")) for source in sources)
        return [name for name in names if name.strip(".")]


# These structs only check the types of the fields that are read or added to.


class _Named(Struct, rename="camel"):
    """This is an entry of a list, such as a variable."""

    name: str


class _Mount(_Named):
    """This is a container's mount of a volume."""

    mount_path: str


class _Resources(Struct):
    """This is what a container asks for."""

    limits: dict[str, str | float] = {}
    requests: dict[str, str | float] = {}
    claims: list[_Named] = []


class _Container(Struct, rename="camel"):
    """This is a container."""

    env: list[_Named] = []
    volume_mounts: list[_Mount] = []
    resources: _Resources | None = None


class _Volume(_Named):
    """This is a volume of the pod."""

    persistent_volume_claim: dict[str, Any] | None = None


class _Spec(Struct, rename="camel"):
    """This is the pod's spec."""

    containers: list[_Container] = []
    volumes: list[_Volume] = []
    resource_claims: list[_Named] = []


class _Metadata(Struct):
    """This is the pod's metadata."""

    namespace: str = ""
    labels: dict[str, Any] = {}
    annotations: dict[str, Any] = {}


class _Pod(Struct):
    """This is the whole template."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec | None = None


def read_template(path: str | None) -> PodTemplate:
    """Read this file, or else the one that the environment names. Neither is an empty template."""
    if path is None:
        path = os.environ.get(VARIABLE)
        if not path:
            return PodTemplate({}, {}, {})
    try:
        return _template_of(_load(path))
    except YamlLimitError as error:
        raise UserError(f"{path}, line {error.line}: {error}") from None
    except YAMLError as error:
        # The parser's own message would quote the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        advice = advice_on_syntax(error)
        raise UserError(f"{path}{place}: this is not valid YAML. {advice}") from None
    except OSError as error:
        raise UserError(f"cannot read the pod template {path}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{path}: {one_line(str(error)).rstrip('.')}.") from None


def _load(path: str) -> Any:
    with open(os.path.expanduser(path), "rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError(f"a pod template may have {_MAX_FILE_BYTES >> 10} KiB at most")
    text = decode_text(content)
    if pasted := re.search(r"^```|^[ -]*(?:[\w./-]+:)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        what = "a fence of Markdown" if pasted[0] == "```" else "a space that does not break"
        raise ValueError(f"line {line} has {what}, as when text is pasted from a page. Remove it")
    return _as_kubectl_reads(load_yaml(text, _MAX_FILE_BYTES))


def _as_kubectl_reads(value: Any) -> Any:
    """Return plain JSON values. A null is no value, and a mode such as 0400 is octal."""
    if isinstance(value, dict):
        return {str(k): _as_kubectl_reads(each) for k, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_as_kubectl_reads(each) for each in value]
    if written := getattr(value, "written", None):
        return int(written, 8) if re.fullmatch("0[0-7]+", written) else int(value)
    if not isinstance(value, str | float | bool | None):
        raise ValueError(f"it has a value of type {type(value).__name__}, which no pod has")
    return value


def _template_of(document: Any) -> PodTemplate:
    if not isinstance(document, dict) or not document:
        raise ValueError(f"this is not a pod template. {_EXAMPLE}")
    kind = document.get("kind", "PodTemplate" if list(document) == ["template"] else "Pod")
    if kind == "PodTemplate":
        return _template_of(document.get("template"))
    if kind in ("Job", "Deployment", "StatefulSet"):
        raise ValueError(f"its kind is '{kind}'. Keep only what is under its spec.template")
    if kind != "Pod":
        raise ValueError(f"its kind is {quoted(str(kind))}. {_EXAMPLE}")
    if document.keys().isdisjoint(_TOP_LEVEL):
        document = {"spec": document}
    if stray := [key for key in document if key not in _TOP_LEVEL]:
        raise ValueError(f"a Pod has no {quoted(stray[0])} at its top. {_EXAMPLE}")
    stated = msgspec.convert(document, _Pod).metadata

    keys: dict[str, str] = {}
    metadata: Document = {}
    for section, entries in (("annotations", stated.annotations), ("labels", stated.labels)):
        for key, value in entries.items():
            if not isinstance(value, str):
                raise ValueError(f"in its {section}, put quotes around the value of {quoted(key)}")
        keys |= {key: value for key, value in entries.items() if key.startswith(PREFIX)}
        if others := {key: value for key, value in entries.items() if key not in keys}:
            metadata[section] = others
    namespace = parse_namespace(stated.namespace) if stated.namespace else None
    template = PodTemplate(metadata, document.get("spec", {}), keys, namespace)
    _refuse_clashes(template)
    _refuse_unquoted_variables(template)
    return template


def _refuse_clashes(template: PodTemplate) -> None:
    for field, needed in _FIXED.items():
        if template.spec.get(field, needed) != needed:
            raise ValueError(f"spec.{field} has to be {needed}. Leave it out")
    if "nodeName" in template.spec:
        raise ValueError("spec.nodeName would pass by the queue. Use a nodeSelector")
    for field in ("command", "args"):
        if field in template.container:
            raise ValueError(f"the first container runs your command. Leave out its {field}")


def _refuse_unquoted_variables(template: PodTemplate) -> None:
    """The API server would refuse `value: 8` too, but without naming the variable."""
    for container in template.spec.get("containers", ()):
        for entry in container.get("env", ()):
            if not isinstance(entry.get("value", ""), str):
                name = quoted(entry["name"])
                raise ValueError(f"in its env, put quotes around the value of {name}")
