"""The public surface as lines of text, so that a promise kept is a line that is still there."""

import argparse
import importlib.util
import inspect
import re
import typing

from ruamel.yaml import YAML

from giveway._audit.findings.finding import Basis, FindingKind
from giveway._audit.findings.slurm.past import PastKind
from giveway._backends import outcome_lines
from giveway._cli.main import COMMANDS, module_of
from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._drivers.local.doctor import check
from giveway._drivers.replay import run_log
from giveway._kube.stored import admission_rules, state_store, status
from giveway._kube.stored.binding_record import ATTEMPT, NOTICE, REPORT_TO
from giveway._kube.translate import keys
from giveway._kube.translate.maintenance import MAINTENANCE
from giveway._kube.translate.not_schedulable import PendingReason
from giveway._kube.translate.resources import OWN_TAINTS
from giveway._model.calendar import DeadlineState
from giveway._model.checkpoints import NoticeOutcome
from giveway._model.decisions import ACTIONS
from giveway._model.doubts import DoubtKind
from giveway._model.job import QuotaClass
from giveway._model.mig_changes import MigStep
from giveway._model.reasons import LayoutObstacle, PreemptionReason
from giveway._model.resources import DeviceState
from giveway._policy.declared import combining
from giveway._policy.json_schema import policy_json_schema
from giveway._protocol.status import JobStory, SchedulerStatus
from giveway._sources.history import csv_jobs, fleets
from giveway._store.ledger import tables
from giveway._store.ledger.rows import VerdictKind
from giveway._store.records import JobState
from giveway.whatif._export import differences
from tests.checkpoint.runs import need
from tests.released.stored import REASONS, RECORDS, shape_of
from tests.support import ROOT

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
        "deadline state": DeadlineState,
        "MIG step": MigStep,
        "MIG obstacle": LayoutObstacle,
        "shadow verdict": VerdictKind,
        "finding": [*FindingKind, *(f"past {kind}" for kind in PastKind)],
        "finding's basis": Basis,
        "doubt": DoubtKind,
        "doctor's outcome": check.Outcome,
        "export's difference": differences.Kind,
        "Ready reason": combining.Outcome,
        "node key": [MAINTENANCE, *OWN_TAINTS],
        "policy value": _choices_in(schema),
        "custom resource": _custom_resources(),
        "history column": _headings(csv_jobs._COLUMNS),
        "nodes column": _headings(fleets._COLUMNS),
        "run log column": (f"{name} at {place}" for place, name in enumerate(run_log._HEADER)),
        # No one backend prints all of these fields, but mypy holds each of them to these types.
        "json any status": _public_fields(SchedulerStatus),
        "json any why": _public_fields(JobStory),
        "variable": _in_the_source(r"\bGIVEWAY_[A-Z_]+") & _in_the_manual(r"GIVEWAY_[A-Z_]+"),
        "metric": _metrics(),
        "stored choice": _stored_choices(),
        "stored name": _stored_names(),
    }
    return [f"{kind} {name}" for kind, found in kinds.items() for name in found]


def _choices_in(schema, path=""):
    yield from (f"{path} = {value}" for value in schema.get("enum", ()) if value is not None)
    for key, inner in schema.get("properties", {}).items():
        yield from _choices_in(inner, f"{path}.{key}")
    for inner in schema.get("anyOf", ()):
        yield from _choices_in(inner, path)
    if isinstance(inner := schema.get("additionalProperties"), dict):
        yield from _choices_in(inner, f"{path}.*")


def _custom_resources():
    for path in (ROOT / "deploy/helm/giveway/definitions").iterdir():
        spec = YAML(typ="safe").load(path)["spec"]
        for version in spec["versions"]:
            kind = f"{spec['group']}/{version['name']} {spec['names']['kind']}"
            yield f"{kind} is {spec['scope']} {spec['names']['plural']}"
            schema = version["schema"]["openAPIV3Schema"]
            yield from (f"{kind} {key}" for key in policy_keys(schema))


def _headings(columns):
    for name, column in columns.items():
        yield from (f"{name} {heading}" for heading in column.headings.split())


def _public_fields(kind):
    """These types also hold what a server tells a command, and `--json` does not print."""
    private = re.compile(r"\.(mig|waiting_left_out|outlook\.giving_way\[\]\.(name|user|tier))$")
    return (path for path in shape_of(kind) if not private.match(path))


def _in_the_source(pattern, files="**/*.py"):
    paths = (ROOT / "src/giveway").glob(files)
    return {found for path in paths for found in re.findall(pattern, path.read_text())}


def _in_the_manual(pattern):
    paths = (ROOT / "docs").rglob("*.md")
    return {found for path in paths for found in re.findall(pattern, path.read_text())}


def _metrics():
    """`outputs` has those that one machine serves, with their labels. These are the others too."""
    gauges = _in_the_source(r'_gauge\(\s*"(\w+)"', "_web/metrics.py")
    counters = _in_the_source(r'CounterMetricFamily\(\s*"(\w+)"', "_web/metrics.py")
    return [*(f"giveway_{name}" for name in gauges), *(f"{name}_total" for name in counters)]


def _stored_choices():
    """`records.json` has each field, but only one of the values that a field may hold."""
    lines = (f"{name} {line}" for name, kind in RECORDS.items() for line in shape_of(kind))
    return (line for line in lines if " = " in line)


def _stored_names():
    """These are the names under which a later version has to look for what is in a cluster."""
    store = state_store
    yield from (f"annotation {keys.PREFIX}{key}" for key in keys._SCHEDULERS_KEYS)
    for key in (store.RESTART_RECORDS, store.AWAITED_ENDS, store.ENGINE_STATE):
        yield f"ConfigMap {store.STATE} {key}"
    yield f"ConfigMap {store.STATE} {store.LAST_GOOD_POLICY}"
    for key in (status.REPORT, status.START_ESTIMATES, status.CURRENT_CONDITIONS):
        yield f"ConfigMap {store.STATUS} {key}"
    yield f"ConfigMap {store.STATUS} {admission_rules.ADMISSION_RULES}"
    yield f"Secret {store.SECRET} {store.TOKEN}"
    yield f"Lease {status.LEASE}"
    yield f"program {importlib.util.find_spec(outcome_lines.WORKER[-1]).name}"


def _routes():
    return CheckpointEndpoint(None).application().router.routes()


def policy_keys(schema, path=""):
    for key, inner in schema.get("properties", {}).items():
        yield from (f"{path}.{key}", *policy_keys(inner, f"{path}.{key}"))
    if isinstance(inner := schema.get("additionalProperties"), dict):
        yield from policy_keys(inner, f"{path}.*")
    if isinstance(inner := schema.get("items"), dict):
        yield from policy_keys(inner, f"{path}[]")


def python(name):
    need(*MODULES[name])
    module = importlib.import_module(name)
    for public in module.__all__:
        thing = getattr(module, public)
        yield f"{name}.{public}"
        if inspect.isclass(thing):
            bases = (base for base in thing.__mro__[1:-1] if _is_known_to_users(base))
            yield from (f"{name}.{public} is a {base.__name__}" for base in bases)
        if not (inspect.isclass(thing) and issubclass(thing, Exception)):
            yield from _calls(f"{name}.{public}", thing)
        for member, value in _own_members(thing):
            yield f"{name}.{public}.{member}"
            if inspect.isfunction(value):
                yield from _calls(f"{name}.{public}.{member}", value)


def _is_known_to_users(base):
    is_named = base is not BaseException and not base.__name__.startswith("_")
    return is_named and base.__module__ in ("builtins", "concurrent.futures._base", *MODULES)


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
