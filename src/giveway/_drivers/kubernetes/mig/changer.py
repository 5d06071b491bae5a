"""This module carries out the engine's changes of MIG layout, on the nodes' labels.

All that it knows is in the nodes' annotations, so a new leader goes on where the last one stopped.
"""

import asyncio
import logging
import time

from msgspec.structs import replace

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.mig import protocol
from giveway._drivers.kubernetes.mig.config_map import write_configs
from giveway._drivers.kubernetes.mig.protocol import CONFIG_LABEL, STATE_LABEL
from giveway._drivers.kubernetes.mig.survey import capable_nodes, describe_node, restriction_to
from giveway._kube.client.api import Api, ApiError
from giveway._kube.objects.kinds import NODES
from giveway._kube.stored.mig_record import MIG_CHANGE, MigRecord
from giveway._model.mig_changes import MigChange, MigStep
from giveway._model.resources import Node
from giveway._service.reports import mig_problems

log = logging.getLogger(__name__)

_REVIEW_EVERY = 0.25
_PAUSE_PER_SECOND_OF_WORK = 20
_RETRY_REFUSAL_AFTER = 5.0
_SEEN_WITHIN = 10.0
_MOST_SETTLING = 10.0
_MAX_TRIES = 3
_MAX_LISTED = 10
_NOT_TURNED_ON = (
    "the scheduler has not been given mig-manager's ConfigMap. "
    "Set the chart's migConfigMap, or serve's --mig-config"
)
_WITH_MIG_MANAGER = (MigStep.CUTTING, MigStep.REVERTING, MigStep.BROKEN)


class LayoutChanger:
    """This has the engine review the layouts, and stores and carries out what it decides."""

    def __init__(
        self, api: Api, driver: KubernetesDriver, writer: BackgroundWriter, config_map: str | None
    ) -> None:
        self._api = api
        self._driver = driver
        self._records = driver.mig
        self._writer = writer
        self._config_map = config_map
        self._refusal: str | None = None
        self._prepared: set[tuple[str, float]] = set()
        """The planned changes whose layouts are in the ConfigMap, by node and date."""
        self._written: dict[str, tuple[str | None, float]] = {}
        """For each write that no step has seen yet, the text that it replaced, and when."""
        self._in_place_since: dict[str, float] = {}
        self._reviewed: dict[str, MigChange] = {}
        self._worked = 0.0

    def problems(self) -> list[str]:
        unreadable = sorted(self._records.unreadable.items())[:_MAX_LISTED]
        problems = [
            f"on node {name}, {MIG_CHANGE} cannot be read: {error}. "
            "Its MIG layout is left alone until that annotation is removed."
            for name, error in unreadable
        ]
        if self._driver.engine.policy.mig.automatic and not self._config_map:
            problems.append(f"mig.automatic does nothing, as {_NOT_TURNED_ON}.")
        if self._refusal:
            problems.append(f"MIG layouts cannot be changed: {self._refusal}")
        return [*problems, *mig_problems(self._driver.engine)]

    async def run(self) -> None:
        driver = self._driver
        while True:
            await asyncio.sleep(max(_REVIEW_EVERY, self._worked * _PAUSE_PER_SECOND_OF_WORK))
            if not (driver.loop.steps and driver.is_ready() and self._has_seen_own_writes()):
                continue
            try:
                if not (await self._take_answers() or await self._prepare()):
                    await self._review()
                self._refusal = None
            except ApiError as error:
                if not (error.is_transient or error.status == 409):
                    if self._refusal is None:
                        log.warning("MIG layouts cannot be changed: %s", error)
                    self._refusal = str(error)
                    await asyncio.sleep(_RETRY_REFUSAL_AFTER)

    def _has_seen_own_writes(self) -> bool:
        self._written = {
            name: (text, at)
            for name, (text, at) in self._written.items()
            if self._records.texts.get(name) == text and time.monotonic() < at + _SEEN_WITHIN
        }
        return not self._written

    def _date(self) -> float:
        return self._driver.clock.now() + self._driver.loop.date_ahead

    def _at(self, *steps: MigStep) -> list[tuple[MigRecord, Node]]:
        nodes = self._driver.nodes.by_name
        records = self._records.by_node.items()
        return [(each, nodes[name]) for name, each in records if each.change.step in steps]

    async def _take_answers(self) -> bool:
        """Store what mig-manager has done on one node, and say whether there was any news."""
        delay = self._driver.engine.policy.mig.config_delay
        for record, node in self._at(*_WITH_MIG_MANAGER):
            if not self._is_settling(record, node, min(delay, _MOST_SETTLING)):
                new = protocol.after_answer(record, node, self._date(), delay)
                if new != record:
                    await self._store(new)
                    return True
        return False

    def _is_settling(self, record: MigRecord, node: Node, span: float) -> bool:
        """On the way back, a `success` may be of the run that was given up, so it has to last."""
        if record.change.step is MigStep.CUTTING or not protocol.is_in_place(record, node):
            self._in_place_since.pop(node.name, None)
            return False
        since = self._in_place_since.setdefault(node.name, time.monotonic())
        return time.monotonic() < since + span

    async def _prepare(self) -> bool:
        """See that planned changes can be made, before any job is stopped for them."""
        planned = {(n.name, r.change.planned_at): (r, n) for r, n in self._at(MigStep.PLANNED)}
        self._prepared &= planned.keys()
        new = planned.keys() - self._prepared
        for key in sorted(new):
            record, node = planned[key]
            if problem := await self._why_impossible(record.change, node):
                called_off = record.change.called_off(self._date(), problem)
                await self._store(replace(record, change=called_off))
                break
            self._prepared.add(key)
        return bool(new)

    async def _why_impossible(self, change: MigChange, node: Node) -> str | None:
        if not self._config_map:
            return _NOT_TURNED_ON
        if problem := protocol.why_unchangeable(node, dict(node.labels)):
            return problem
        # With no right to patch nodes, this raises, and the change stays planned.
        await self._api.patch(f"/api/v1/nodes/{node.name}", {}, dryRun="All")
        nodes = self._driver.informers.by_name(NODES).values()
        in_use = {each.metadata.labels.get(CONFIG_LABEL, "") for each in nodes}
        for record in self._records.by_node.values():
            if not record.change.has_ended:
                in_use.update(protocol.configs_for(record.change), [record.config_before])
        try:
            await write_configs(self._api, self._config_map, protocol.configs_for(change), in_use)
        except ValueError as error:
            return str(error)
        except ApiError as error:
            if error.is_transient or error.status == 409:
                raise
            return f"ConfigMap {self._config_map} cannot be written: {error}"
        return None

    async def _review(self) -> None:
        driver = self._driver
        records = dict(self._records.by_node)
        stored = {name: record.change for name, record in records.items()}
        changing = {name for name, change in stored.items() if not change.has_ended}
        is_automatic = bool(driver.engine.policy.mig.automatic and self._config_map)
        if not (is_automatic or changing or stored != self._reviewed):
            return

        began_at = time.monotonic()
        capable = capable_nodes(driver.nodes.by_name) if is_automatic or changing else {}
        nodes = [
            node
            for name, node in capable.items()
            if name in changing or (is_automatic and self._may_change(node))
        ]
        described = [describe_node(node, records.get(node.name)) for node in nodes]
        now = driver.clock.now()
        changes = driver.engine.review_mig(now, described, stored, restriction_to(nodes))
        self._worked = time.monotonic() - began_at
        new = [self._record_of(change, records.get(change.node)) for change in changes]
        for record in new:
            # No job may start there from now on. A drain is lifted only once that is stored.
            if record.change.step is MigStep.CLEARING:
                self._records.by_node[record.change.node] = record
        if new or driver.engine.has_news or stored != self._reviewed:
            driver.loop.wakeup.set()
        self._reviewed = stored
        texts = dict(self._records.texts)
        for record in new:
            name = record.change.node
            if self._records.texts.get(name) == texts.get(name):
                await self._store(record)

    def _may_change(self, node: Node) -> bool:
        is_readable = node.name not in self._records.unreadable
        return is_readable and not protocol.why_unchangeable(node, dict(node.labels))

    def _record_of(self, change: MigChange, old: MigRecord | None) -> MigRecord:
        if old is None or change.step is MigStep.PLANNED:
            return MigRecord(change)
        node = self._driver.nodes.by_name[change.node]
        if change.step is MigStep.CUTTING:
            if problem := protocol.why_unchangeable(node, dict(node.labels)):
                return replace(old, change=change.called_off(change.step_at, problem))
            return protocol.begin_cutting(old, change, node)
        if change.step in (MigStep.REVERTING, MigStep.BROKEN):
            change = replace(change, problem=f"{change.problem} ({protocol.describe_wait(node)})")
        return protocol.with_change(old, change)

    async def _store(self, record: MigRecord) -> None:
        """Write a record and the label that it asks for, unless either has changed meanwhile."""
        name = record.change.node
        path = f"/api/v1/nodes/{name}"
        old = self._records.by_node.get(name)
        text = self._records.texts.get(name)
        node = self._driver.nodes.by_name.get(name)
        label = dict(node.labels).get(CONFIG_LABEL) if node else None
        patch: dict[str, object] = {"annotations": {MIG_CHANGE: record.encode()}}
        asks_anew = record.config != (old.config if old else "")
        if record.change.step in _WITH_MIG_MANAGER and asks_anew:
            patch["labels"] = {CONFIG_LABEL: record.config, STATE_LABEL: None}
        for tries in range(1, _MAX_TRIES + 1):
            metadata = (await self._api.find(path) or {}).get("metadata")
            if not metadata or metadata.get("annotations", {}).get(MIG_CHANGE) != text:
                return
            if "labels" in patch and metadata.get("labels", {}).get(CONFIG_LABEL) != label:
                return
            try:
                patch["resourceVersion"] = metadata["resourceVersion"]
                await self._api.patch(path, {"metadata": patch})
                break
            except ApiError as error:
                if error.status != 409 or tries == _MAX_TRIES:
                    raise
        self._written[name] = text, time.monotonic()
        if not (record.is_last_try and asks_anew):
            self._announce(record.change)

    def _announce(self, change: MigChange) -> None:
        text = change.describe()
        is_bad = bool(change.problem)
        log.log(logging.WARNING if is_bad else logging.INFO, "on node %s, %s", change.node, text)
        if node := self._driver.informers.get(NODES, "", change.node):
            reason = "MigLayout" + change.step.title().replace("-", "")
            self._writer.event(node, reason, f"{text[0].upper()}{text[1:]}.", warning=is_bad)
