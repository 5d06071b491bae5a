"""This module queues jobs that have ended again, for `giveway rerun` and `giveway resume`.

A Job that has finished cannot start again, so it is made anew under its name. It takes over the
old one's pods, for their output, and its Service.
"""

import asyncio
import contextlib
import copy
import json
import re
import tempfile
import time
from typing import Any

from giveway._backends.kubernetes.changing.annotating import (
    annotate,
    check_changes,
    check_is_whole,
    for_all,
    release_of,
)
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.listing import awaited_by, targets_of
from giveway._backends.kubernetes.names import Name, jobs_path
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.reports import Reports, deadline_in
from giveway._backends.kubernetes.session import to_its_end
from giveway._backends.kubernetes.states import LIVE, UNSUCCESSFUL, has_finished, state_of
from giveway._backends.kubernetes.targets import (
    Finder,
    NoSuchJob,
    Target,
    sweep_id_of,
)
from giveway._backends.kubernetes.watching import Watch
from giveway._backends.kubernetes.workloads import CHECKPOINT_DIR, WorkloadWithPods
from giveway._kube.client.api import ApiError
from giveway._kube.objects.batch import JOB_NAME
from giveway._kube.stored.ending import ENDED
from giveway._kube.stored.suspension_mark import SUSPENDED
from giveway._kube.translate import steering
from giveway._kube.translate.keys import PREFIX
from giveway._kube.translate.suspension import ADMITTED_BY_KUEUE
from giveway._protocol.dates import show_moment
from giveway._protocol.errors import UserError
from giveway._protocol.repeats import nothing_to_repeat
from giveway._protocol.status import RepeatStatus

_NAMED_CHECKPOINT_DIR = f"{PREFIX}named-checkpoint-dir"
_CONTROLLERS_LABELS = (JOB_NAME, "job-name", "batch.kubernetes.io/controller-uid", "controller-uid")
_GONE_WITHIN = 120.0
_SUSPENDED_WITHIN = 20.0
_SEEN_WITHIN = 10.0
_LOOK_EVERY = 0.1


class Repetition:
    """A Repetition is one request to rerun or resume."""

    def __init__(
        self,
        cluster: Cluster,
        *,
        from_checkpoint: bool,
        only_failed: bool = False,
        time_limit: float | None,
    ) -> None:
        self._cluster = cluster
        self._api = cluster.session.api
        self._finder = Finder(cluster, self._api)
        self._from_checkpoint = from_checkpoint
        self._only_failed = only_failed
        self._time_limit = time_limit

    async def carry_out(self, job_id: str) -> RepeatStatus:
        watch = Watch(self._cluster, job_id)
        check_is_whole((await watch.look()).works[0], "repeat")
        await watch.until(self._has_settled, _SUSPENDED_WITHIN)
        # A watch remembers pods that have gone, which are no longer there to be kept.
        target = await self._finder.find(job_id)
        works = self._choose(target)
        if not works:
            return {"id": target.id, "count": 0, "dependents": []}
        first = works[0]
        if first.kind != "Job" and (first.kind == "Pod" or self._must_be_made_anew(first)):
            raise UserError(
                f"{target.id} is a {first.kind}, and only a Job can be made anew. "
                "Create it again with kubectl."
            )
        await self._check_dependencies(target.id, first)
        if self._time_limit:
            published = Published(self._api, self._cluster.scheduler_namespace)
            limit = {steering.NEW_TIME_LIMIT: steering.duration_text(self._time_limit)}
            await check_changes(published, first, limit)
        others = targets_of(await self._finder.jobs_in(first.metadata.namespace, with_pods=False))
        await for_all(works, self._repeat)
        dependents = _dependents(
            sweep_id_of(first) or first.id, {work.id for work in works}, others
        )
        await asyncio.gather(*map(self._until_it_waits_again, dependents))
        return {"id": target.part(works).id, "count": len(works), "dependents": dependents}

    def _choose(self, target: Target) -> list[WorkloadWithPods]:
        """Return what is to run again, or nothing if that is no mistake."""
        states = [*UNSUCCESSFUL] if self._from_checkpoint else [*UNSUCCESSFUL, "done"]
        if self._only_failed:
            states = ["failed"]
        works = [work for work in target.works if state_of(work).name in states]
        state = Reports().of(target)["state"]
        if works or self._only_failed or state == "waiting":
            return works
        raise nothing_to_repeat(
            target.id,
            has_ended=state not in LIVE,
            is_group=target.is_group,
            is_resume=self._from_checkpoint,
        )

    async def _check_dependencies(self, job_id: str, work: WorkloadWithPods) -> None:
        for awaited in steering.awaited_in(
            {steering.AFTER: work.metadata.keys.get(steering.AFTER, "")}
        ):
            with contextlib.suppress(NoSuchJob):
                other = await self._finder.find(f"{work.metadata.namespace}/{awaited}")
                if any(state_of(each).name in UNSUCCESSFUL for each in other.works):
                    raise UserError(
                        f"job {job_id} is to run after job {other.id}, which did not succeed. "
                        "Rerun or resume that, and this one comes back with it."
                    )

    async def _until_it_waits_again(self, job_id: str) -> None:
        """Or a `wait` that comes next would find it ended still."""
        watch = Watch(self._cluster, job_id)
        with contextlib.suppress(NoSuchJob):
            await watch.look()
            await watch.until(
                lambda target: not any(map(_ended_by_dependency, target.works)), _SEEN_WITHIN
            )

    def _has_settled(self, target: Target) -> bool:
        """Say whether each Job that is to be made anew has been suspended, or never will be."""
        return not any(
            ENDED not in work.metadata.annotations or work.spec.get("suspend")
            for work in self._choose(target)
            if work.kind == "Job" and self._must_be_made_anew(work) and _may_have_waiting_pods(work)
        )

    def _must_be_made_anew(self, work: WorkloadWithPods) -> bool:
        return has_finished(work) or not self._from_checkpoint

    async def _repeat(self, work: WorkloadWithPods) -> None:
        annotations = release_of(work) | dict.fromkeys((steering.CANCEL, ENDED))
        if self._time_limit:
            annotations[steering.NEW_TIME_LIMIT] = steering.duration_text(self._time_limit)
        if (deadline := deadline_in(work)) and deadline < time.time():
            annotations |= dict.fromkeys(
                (steering.NEW_DEADLINE, steering.NEW_ESCALATE), steering.NONE
            )
            self._cluster.remark_once(
                f"warning: the deadline of job {sweep_id_of(work) or work.id}, "
                f"{show_moment(deadline)}, has passed, so it is dropped. "
                "'giveway update --deadline' sets another."
            )
        if not self._must_be_made_anew(work):
            await annotate(self._cluster, work, annotations)
            return
        manifest = _manifest_of(work, annotations | {SUSPENDED: None, steering.REQUEUE: None})
        if not self._from_checkpoint:
            self._give_new_checkpoint_folder(work, manifest)
        kept = await self._rehearse(work, manifest)
        await to_its_end(lambda: self._make_anew(work, manifest, kept))

    def _give_new_checkpoint_folder(self, work: WorkloadWithPods, manifest: dict[str, Any]) -> None:
        for variable in manifest["spec"]["template"]["spec"]["containers"][0].get("env", ()):
            if variable["name"] != CHECKPOINT_DIR:
                continue
            if work.was_made_by_run and _NAMED_CHECKPOINT_DIR not in work.metadata.annotations:
                match = re.fullmatch(r"(.*)\.run([0-9]{1,9})", variable.get("value", ""))
                folder, count = (match[1], int(match[2])) if match else (variable.get("value"), 1)
                if folder:
                    variable["value"] = f"{folder.rstrip('/')}.run{count + 1}"
                    continue
            self._cluster.remark_once(
                f"warning: job {sweep_id_of(work) or work.id} names its own checkpoint folder, "
                "which cannot be seen from here. It will go on from any checkpoint that is there"
            )

    async def _rehearse(self, work: WorkloadWithPods, manifest: dict[str, Any]) -> list[str]:
        """Meet any refusal while nothing is deleted yet. Return the paths of what is to be kept."""
        namespace = work.metadata.namespace
        try:
            await self._api.send("POST", jobs_path(namespace), manifest, dryRun="All")
        except ApiError as error:
            if error.status != 409:  # The name is checked last.
                raise
        kept = [each.pod.path for each in work.members] if _leaves_its_pods(work) else []
        rehearsed = kept[:1]
        if work.spec["template"]["spec"].get("subdomain") == work.metadata.name:
            path = f"{Name(namespace, '').namespace_path}/services/{work.metadata.name}"
            owners = (await self._api.find(path) or {"metadata": {}})["metadata"]
            if any(each["uid"] == work.metadata.uid for each in owners.get("ownerReferences", ())):
                kept.append(path)
                rehearsed.append(path)
        for path in rehearsed:
            await self._api.patch(path, {}, dryRun="All")
        return kept

    async def _make_anew(
        self, work: WorkloadWithPods, manifest: dict[str, Any], kept: list[str]
    ) -> None:
        leaves_pods = _leaves_its_pods(work)
        for path in () if leaves_pods else kept:
            await self._api.patch(path, {"metadata": {"ownerReferences": None}})
        options = {
            "propagationPolicy": "Orphan" if leaves_pods else "Foreground",
            "preconditions": {"uid": work.metadata.uid},
        }
        try:
            await self._api.send("DELETE", work.path, options)
        except ApiError as error:
            if not error.is_unanswered:
                raise
        try:
            uid = await self._create_once_gone(work, manifest)
        except ApiError as error:
            with tempfile.NamedTemporaryFile("w", suffix=".json", delete=False) as file:
                json.dump(manifest, file, indent=2)
            self._cluster.remark(
                f"job {work.id} was deleted, and could not be made anew. "
                f"To make it: kubectl create -f {file.name}"
            )
            raise error from None
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": work.metadata.name, "uid": uid}
        for path in kept:
            try:
                await self._api.patch(path, {"metadata": {"ownerReferences": [owner]}})
            except ApiError as error:
                if error.status != 404:
                    self._cluster.remark(f"warning: {path} will outlast job {work.id}: {error}")

    async def _create_once_gone(self, work: WorkloadWithPods, manifest: dict[str, Any]) -> str:
        """Return the new Job's uid. The old one goes once the garbage collector has let it."""
        give_up_at = time.monotonic() + _GONE_WITHIN
        pause = _LOOK_EVERY
        while True:
            try:
                found = await self._api.find(work.path)
                if found is None:
                    path = jobs_path(work.metadata.namespace)
                    found = json.loads(await self._api.create(path, manifest))
                if found["metadata"]["uid"] != work.metadata.uid:
                    return str(found["metadata"]["uid"])
                problem = ApiError(409, f"Job {work.metadata.name} is still being deleted")
            except ApiError as error:
                # A quota counts the old Job for a moment longer.
                if not (error.is_transient or error.status == 409 or "quota" in str(error)):
                    raise
                problem = error
            if time.monotonic() > give_up_at:
                raise problem
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 2.0)


def _may_have_waiting_pods(job: WorkloadWithPods) -> bool:
    is_at_rest = job.spec.get("suspend") and not any(each.is_waiting for each in job.members)
    return not (has_finished(job) or is_at_rest)


def _leaves_its_pods(job: WorkloadWithPods) -> bool:
    """Say whether a Job's pods can be left to the new one, for their output.

    A waiting pod that lost its Job would lose its cancel too, and run. And with a selector of its
    own, the new Job would take the old pods for its own.
    """
    return not (_may_have_waiting_pods(job) or job.spec.get("manualSelector"))


def _manifest_of(work: WorkloadWithPods, changes: dict[str, str | None]) -> dict[str, Any]:
    """Return a Job as it was submitted, with these annotations."""
    old = work.metadata
    spec = copy.deepcopy(work.spec)
    spec["suspend"] = False
    labels = {key: value for key, value in old.labels.items() if key not in changes}
    if not spec.get("manualSelector"):
        del spec["selector"]
        for key in _CONTROLLERS_LABELS:
            labels.pop(key, None)
            spec["template"]["metadata"]["labels"].pop(key, None)
    for section in ("labels", "annotations"):
        for key in ADMITTED_BY_KUEUE:  # The new Job has yet to be admitted.
            spec["template"]["metadata"].get(section, {}).pop(key, None)
    annotations = old.annotations | work.attempts_note() | changes
    metadata = {
        "name": old.name,
        "namespace": old.namespace,
        "labels": labels,
        "annotations": {key: value for key, value in annotations.items() if value is not None},
        "ownerReferences": work.document["metadata"].get("ownerReferences", []),
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _dependents(whole_id: str, repeated: set[str], targets: list[Target]) -> list[str]:
    """Return what had ended since the repeated jobs had. The scheduler has that wait again."""
    unsuccessful = {
        target.id
        for target in targets
        for work in target.works
        if work.id not in repeated and state_of(work).name in UNSUCCESSFUL
    }
    live = {whole_id} - unsuccessful
    left = [
        each
        for each in targets
        if each.id != whole_id and any(map(_ended_by_dependency, each.works))
    ]
    dependents: list[str] = []
    while found := [
        target
        for target in left
        if live.intersection(awaited := awaited_by(target.works[0]))
        and not (unsuccessful - live).intersection(awaited)
    ]:
        dependents += [target.id for target in found]
        live.update(dependents)
        left = [target for target in left if target.id not in live]
    return dependents


def _ended_by_dependency(work: WorkloadWithPods) -> bool:
    return state_of(work).reason["kind"] == "dependency-failed"
