"""The public surface as lines of text, so that a promise kept is a line that is still there."""

import argparse
import importlib
import inspect
import typing

from ruamel.yaml import YAML

from giveway._cli.main import COMMANDS, module_of
from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._kube.stored.binding_record import ATTEMPT, NOTICE, REPORT_TO
from giveway._kube.translate import keys
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.decisions import ACTIONS
from giveway._model.job import QuotaClass
from giveway._model.reasons import AnyReason, PreemptionReason
from giveway._model.resources import DeviceState
from giveway._policy.json_schema import policy_json_schema
from giveway._store.ledger import tables
from giveway._store.records import JobState
from tests.checkpoint.runs import need
from tests.support import ROOT

REASONS = {kind.__struct_config__.tag: kind for kind in typing.get_args(AnyReason)}
ACCEPTS = {0: [""], None: ["VALUE"], "?": ["?", "VALUE"], "+": ["+", "VALUE"], "...": ["..."]}
ACCEPTS["*"] = ["*", "?", *ACCEPTS["+"]]
"""By argparse's `nargs`. An argument that takes any number of values still takes one."""
MODULES = {
    "giveway.jobs": (),
    "giveway.whatif": (),
    "giveway.checkpoint": (),
    "giveway.checkpoint.pytorch": ("torch",),
    "giveway.checkpoint.deepspeed": ("torch",),
    "giveway.checkpoint.lightning": ("lightning",),
    "giveway.checkpoint.transformers": ("transformers",),
}


def arguments_of(command):
    module_of(command).add_arguments(parser := argparse.ArgumentParser(add_help=False))
    return parser._actions


def commands():
    for command in COMMANDS:
        arguments = arguments_of(command)
        # A command that needs fewer arguments than it did breaks nobody.
        positionals = sum(not each.option_strings for each in arguments)
        needed = sum(each.required for each in arguments)
        for count in range(needed, max(needed, positionals) + 1):
            yield f"giveway {command} needs {count}"
        for each in arguments:
            for name in each.option_strings or [each.metavar or each.dest]:
                for value in each.choices or ACCEPTS[each.nargs]:
                    yield f"giveway {command} {name} {value}".strip()


def paths_in(tree, path=""):
    if isinstance(tree, dict):
        for key, inner in tree.items():
            yield from (f"{path}.{key}", *paths_in(inner, f"{path}.{key}"))
    elif isinstance(tree, list):
        for inner in tree:
            yield from paths_in(inner, f"{path}[]")


def names():
    values = YAML(typ="safe").load(ROOT / "deploy/helm/giveway/values.yaml")
    schema = policy_json_schema()
    kinds = {
        "reason": REASONS,
        "card state": DeviceState,
        "ground": PreemptionReason,
        "state": JobState,
        "standing": QuotaClass,
        "at_notice": NoticeOutcome,
        "action": ACTIONS.values(),
        "condition": PendingReason,
        "pod key": [*(keys.PREFIX + key for key in keys._USERS_KEYS), NOTICE, ATTEMPT, REPORT_TO],
        "chart value": paths_in(values),
        "policy key": policy_keys(schema),
        "route": (f"{r.method} {r.resource.canonical}" for r in _routes()),
        "ledger column": (*tables.runs.c, *tables.decisions.c),
    }
    return [f"{kind} {name}" for kind, found in kinds.items() for name in found]


def _routes():
    return CheckpointEndpoint(None).application().router.routes()


def policy_keys(schema, path=""):
    for key, inner in schema.get("properties", {}).items():
        yield from (f"{path}.{key}", *policy_keys(inner, f"{path}.{key}"))
    if isinstance(inner := schema.get("additionalProperties"), dict):
        yield from policy_keys(inner, f"{path}.*")


def python(name):
    need(*MODULES[name])
    module = importlib.import_module(name)
    for public in module.__all__:
        thing = getattr(module, public)
        yield f"{name}.{public}"
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            yield from _calls(f"{name}.{public}", thing)
        for member, value in _own_members(thing):
            yield f"{name}.{public}.{member}"
            if inspect.isfunction(value):
                yield from _calls(f"{name}.{public}.{member}", value)


def _own_members(thing):
    """A callback's hooks are its framework's."""
    for base in getattr(thing, "__mro__", ()):
        if base.__module__.startswith("giveway") and not issubclass(base, Exception):
            yield from (pair for pair in vars(base).items() if not pair[0].startswith(("_", "on_")))


def _calls(name, callable_):
    parameters = list(inspect.signature(callable_).parameters.values())
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    yield f"{name} needs {sum(each.default is each.empty for each in named)}"
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{name}({each.name}{default})" + f" at {place}" * (each.kind != each.KEYWORD_ONLY)
        if typing.get_origin(each.annotation) is typing.Unpack:
            [options] = typing.get_args(each.annotation)
            yield from (f"{name}({option})" for option in options.__annotations__)
