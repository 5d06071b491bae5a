"""This makes the chart's CustomResourceDefinitions from the structs. Run it after changing those:

python -m tests.drivers.kubernetes.declared.definitions
"""

import io
import json

import msgspec
from ruamel.yaml import YAML

from giveway._kube.objects.teams import GROUP, DeclaredStatus, TeamQueueStatus
from giveway._policy.json_schema import inlined, policy_json_schema
from tests.drivers.kubernetes.harness.control_plane import CHART

FOLDER = CHART / "definitions"
_HEADER = f"# Do not edit. This is made by: python -m {__spec__.name}\n"
_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_BOUNDS = ("minimum", "maximum", "minLength", "maxLength", "maxItems", "pattern", "enum")
_READY = '.status.conditions[?(@.type=="Ready")]'
_VERDICT = {"Ready": f"{_READY}.status", "Reason": f"{_READY}.reason"}


def structural(schema):
    """Return a JSON Schema as Kubernetes takes it, where a value has one type or none."""
    branches = [each for each in schema.get("anyOf", [{}]) if each.get("type") != "null"]
    if len(branches) == 1:
        schema = branches[0] | schema
    made = {"description": schema["description"]} if schema.get("description") else {}
    if len(branches) > 1:
        types = {each.get("type") for each in branches}
        made |= (
            {"x-kubernetes-int-or-string": True} if types == {"string", "integer"} else _ANYTHING
        )
        # A bound applies only to values of its own type.
        return made | {key: each[key] for each in branches for key in _BOUNDS if key in each}

    kind = schema.get("type", "string")
    made["type"] = kind[0] if isinstance(kind, list) else kind
    made |= {key: schema[key] for key in _BOUNDS if key in schema}
    if "exclusiveMinimum" in schema:
        made |= {"minimum": schema["exclusiveMinimum"], "exclusiveMinimum": True}
    if schema.get("required"):
        made["required"] = schema["required"]
    if "items" in schema:
        made["items"] = structural(schema["items"])
    if "properties" in schema:
        made["properties"] = {key: structural(each) for key, each in schema["properties"].items()}
    elif schema.get("additionalProperties"):
        made["additionalProperties"] = structural(schema["additionalProperties"])
    elif made["type"] == "object":
        made |= _ANYTHING
    return made


def _unpruned(schema):
    """Keep misspelt and empty keys for Giveway to refuse. The API server would drop them."""
    if "properties" not in schema:
        return schema
    keys = {key: _unpruned(each) | {"nullable": True} for key, each in schema["properties"].items()}
    return schema | _ANYTHING | {"properties": keys}


def _status(struct):
    schema = msgspec.json.schema(struct)
    return structural(inlined(schema, schema.pop("$defs")))


def _definition(kind, scope, schema, columns, wide, **version):
    plural = f"{kind.lower()}s"
    version["schema"] = {"openAPIV3Schema": {"type": "object", **schema}}
    version["additionalPrinterColumns"] = [
        {"name": name, "type": "string", "jsonPath": path, "priority": int(name in wide)}
        for name, path in (columns | wide).items()
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": scope,
            "names": {"kind": kind, "plural": plural, "categories": ["giveway"]},
            "versions": [{"name": "v1", "served": True, "storage": True, **version}],
        },
    }


def _declared(kind, keys):
    section = policy_json_schema()["properties"][f"{kind.lower()}s"]
    [mapping] = (each for each in section.get("anyOf", [section]) if each["type"] != "null")
    spec = _unpruned(structural(mapping["additionalProperties"]))
    schema = {
        "description": f"A {kind.lower()} of Giveway's policy, with the keys of the policy file.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": _status(DeclaredStatus)},
    }
    columns = {key.capitalize(): f".spec.{key}" for key in keys} | _VERDICT
    wide = {"Message": f"{_READY}.message"}
    made = _definition(kind, "Cluster", schema, columns, wide, subresources={"status": {}})
    # To delete a definition is to delete its objects, and people wrote these.
    made["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
    return made


def _team_queue():
    schema = {
        "description": "A team's guarantee and use, and its waiting workloads in this namespace.",
        "properties": {"status": _status(TeamQueueStatus)},
    }
    first = ".status.workloads[0]"
    columns = {key.capitalize(): f".status.{key}" for key in ("guarantee", "used", "waiting")}
    columns["Next"] = f"{first}.name"
    columns |= {key.capitalize(): f"{first}.{key}" for key in ("place", "tier", "reason")}
    columns["Start"] = f"{first}.estimatedStart"
    wide = {key.capitalize(): f".status.{key}" for key in ("limit", "borrowed")}
    wide["Message"] = f"{first}.message"
    # With no status subresource, one write makes an object and fills it.
    return _definition("TeamQueue", "Namespaced", schema, columns, wide)


def files():
    """Return the text of each file, by name."""
    yaml = YAML()
    yaml.width = 1000
    texts = {}
    for made in (
        _declared("Team", ("parent", "guarantee", "limit")),
        _declared("Reservation", ("team", "gpus", "start", "duration", "repeat")),
        _team_queue(),
    ):
        text = io.StringIO()
        yaml.dump(json.loads(json.dumps(made)), text)
        texts[f"{made['spec']['names']['plural']}.yaml"] = _HEADER + text.getvalue()
    return texts


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
