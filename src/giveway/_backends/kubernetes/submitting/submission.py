"""This module submits a job or a sweep to a cluster, whole or not at all."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import NamedTuple

from giveway._backends.job_spec import JobSpec
from giveway._backends.kubernetes.admission import admitted_as
from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.names import jobs_path
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.submitting import references
from giveway._backends.kubernetes.submitting.checks import check_spec
from giveway._backends.kubernetes.submitting.manifests import Manifests, Objects
from giveway._backends.kubernetes.submitting.pod_template import Document, read_template
from giveway._backends.kubernetes.submitting.reception import reception_of
from giveway._backends.kubernetes.submitting.sizing import size_of
from giveway._kube.client.api import Api, ApiError
from giveway._kube.translate import share_keys, steering
from giveway._kube.translate.keys import KAI_COUNT, unknown_key_warnings
from giveway._kube.translate.shares.means import Means
from giveway._policy.schema import Policy
from giveway._protocol.errors import NOT_ALLOWED, UserError
from giveway._protocol.quoting import one_line, with_full_stop
from giveway._protocol.status import DryRunPlan, ModelStatus
from giveway._protocol.units import count_of, show_duration

_WRITTEN_AT_ONCE = 16
_ANNOUNCED_FROM = 100
"""A sweep of this size takes long enough for its submitter to be killed half way."""
_STRICTLY = {"fieldValidation": "Strict"}
"""Without this, the API server would drop a template's misspelt field."""
_DELETION = {"propagationPolicy": "Background"}


class _Scheduler(NamedTuple):
    """This is what a user can see of the scheduler before submitting."""

    supply: Sequence[ModelStatus] = ()
    means: Sequence[Means] = ()
    is_led: bool = True
    """It is False only if no scheduler is known to lead."""
    rules: Policy | None = None
    mixed_models: frozenset[str] = frozenset()


class _NoSuchClass(Exception):
    """The cluster lacks the PriorityClass of the job's tier, as where the chart makes none."""


class _Exists(UserError):
    """An object of that name is there already."""


class Submission:
    """A Submission is one job or sweep on its way to a cluster. Making one checks it offline."""

    def __init__(self, cluster: Cluster, spec: JobSpec) -> None:
        self._cluster = cluster
        self._warnings = list(check_spec(spec))
        self._template = read_template(spec.pod_template)
        if spec.gpus == 0 or spec.gpu_share or spec.gpu_memory:
            # The options replace what the template says of a share, under whichever key.
            self._template = self._template.without((*share_keys.SIZE_KEYS, KAI_COUNT))
        self._warnings += (
            f"in the pod template, {text}" for text in unknown_key_warnings(self._template.keys)
        )
        self._namespace = spec.job_namespace or self._template.namespace or cluster.config.namespace
        self._spec = spec._replace(
            after=references.within(self._namespace, spec.after),
            after_any=references.within(self._namespace, spec.after_any),
        )
        self._jobs_path = jobs_path(self._namespace)
        self._services_path = f"/api/v1/namespaces/{self._namespace}/services"
        self._attempted: list[str] = []
        """The Jobs that may exist, and that a failure has to take back."""

    def manifest(self) -> str:
        """Return the objects as YAML. This needs a kubeconfig, but no cluster that answers."""
        user = None
        scheduler = _Scheduler()
        with contextlib.suppress(UserError):
            user = self._cluster.user_name()
            scheduler = self._cluster.call(self._look_at_scheduler)
        manifests = self._manifests(scheduler, user)
        text = manifests.as_yaml()
        self._warnings += manifests.warnings()
        self._give_warnings()
        return text

    def dry_run(self) -> DryRunPlan:
        """Check the first Job by the policy and with the API server, and store nothing."""
        user = self._cluster.user_name()

        async def check(api: Api) -> tuple[Manifests, str]:
            scheduler, manifests = await self._prepare(api, user)
            first = next(iter(manifests))
            await self._provide_template(api, manifests, dryRun="All")
            await _create(api, self._jobs_path, first.job, dryRun="All")
            if first.service:
                await _create(api, self._services_path, first.service, dryRun="All")
            return manifests, _judgement_of(first.job, scheduler.rules)

        manifests, judgement = self._cluster.call(check)
        self._give_warnings()
        what = (
            f"a sweep of {count_of(len(manifests.tasks), 'Job')}, each"
            if manifests.tasks
            else "a Job"
        )
        return {
            "plan": [
                f"It would be {what} of {manifests.size}, in namespace {self._namespace}.",
                f"The API server accepts that. {judgement}",
            ]
        }

    def submit(self) -> str:
        """Create the objects, and return the job's id."""
        user = self._cluster.user_name()

        async def create(api: Api) -> str:
            scheduler, manifests = await self._prepare(api, user)
            try:
                await self._create_whole(api, manifests, scheduler)
            except _NoSuchClass:
                manifests = self._manifests(scheduler, user, names_class=False)
                await self._create_whole(api, manifests, scheduler)
            return manifests.id

        job_id = self._cluster.call(create)
        self._give_warnings()
        return job_id

    def _give_warnings(self) -> None:
        for warning in dict.fromkeys(self._warnings):
            self._cluster.remark(f"warning: {one_line(warning)}")

    def _manifests(
        self, scheduler: _Scheduler, user: str | None, *, names_class: bool = True
    ) -> Manifests:
        size = size_of(
            self._spec,
            self._template,
            scheduler.supply,
            scheduler.means,
            self._warnings,
            scheduler.mixed_models,
        )
        return Manifests(
            self._spec,
            self._template,
            size,
            namespace=self._namespace,
            user=user,
            names_class=names_class,
        )

    async def _prepare(self, api: Api, user: str | None) -> tuple[_Scheduler, Manifests]:
        scheduler = await self._look_at_scheduler(api)
        manifests = self._manifests(scheduler, user)
        self._warnings += manifests.warnings()
        await references.check_awaited(api, self._namespace, self._spec)
        has_many_pods = manifests.size.pods > 1 or (
            bool(manifests.tasks) and self._spec.at_once != 1
        )
        self._warnings += await references.check_claims(
            api, self._namespace, self._spec, self._template, has_many_pods=has_many_pods
        )
        return scheduler, manifests

    async def _look_at_scheduler(self, api: Api) -> _Scheduler:
        home = self._cluster.scheduler_namespace
        published = Published(api, home)
        if doubt := await published.check_namespace(self._namespace):
            self._warnings.append(doubt)
        try:
            status = await published.read_published()
            means = await published.read_means()
            is_led = bool(status and await published.read_leader())
        except ApiError as error:
            if error.status != 403:
                raise
            return _Scheduler()
        if not is_led:
            self._warnings.append(f"no Giveway leads in namespace {home}, so the job has to wait.")
        if not status:
            return _Scheduler([], means, is_led, published.rules)
        nodes = status.get("mig", {}).get("nodes", ())
        mixed = frozenset(n["cards"][0]["model"] for n in nodes if n.get("strategy") == "mixed")
        return _Scheduler(status.get("models", []), means, is_led, published.rules, mixed)

    async def _create_whole(self, api: Api, manifests: Manifests, scheduler: _Scheduler) -> None:
        """Create all the objects. After any failure, Ctrl-C included, take back what was made."""
        try:
            await self._create_each(api, manifests, scheduler)
        except BaseException as error:
            made = len(self._attempted)
            if not await self._take_back(api):
                selector = f"-l {steering.SWEEP}=" if manifests.tasks else ""
                self._cluster.remark(
                    f"{manifests.id} may have been submitted in part, and could not be taken back. "
                    f"Run: kubectl delete jobs -n {self._namespace} {selector}{manifests.name}"
                )
            elif made > 1:
                self._cluster.remark("the tasks that had been submitted are deleted again")
            if isinstance(error, ApiError):
                raise api.explain(error) from None
            raise

    async def _create_each(self, api: Api, manifests: Manifests, scheduler: _Scheduler) -> None:
        """The first goes alone, since the others would be refused for the same cause."""
        await self._provide_template(api, manifests)
        rest = iter(manifests)
        first = next(rest)
        uid = await self._create_one(api, first)
        reception = await reception_of(
            api, f"{self._jobs_path}/{first.name}", self._namespace, uid, is_led=scheduler.is_led
        )
        if reception.refusal:
            if f"no PriorityClass with name {manifests.added_class} " in reception.refusal:
                raise _NoSuchClass
            raise UserError(f"the job is refused: {with_full_stop(one_line(reception.refusal))}")
        if reception.warning:
            self._warnings.append(reception.warning)

        if manifests.tasks and len(manifests.tasks) >= _ANNOUNCED_FROM:
            self._cluster.remark(f"submitting the {len(manifests.tasks):,} tasks of {manifests.id}")
        while batch := list(itertools.islice(rest, _WRITTEN_AT_ONCE)):
            # None may still be on its way when the others are taken back.
            creating = asyncio.gather(
                *(self._create_one(api, each) for each in batch), return_exceptions=True
            )
            try:
                results = await asyncio.shield(creating)
            except asyncio.CancelledError:
                await creating
                raise
            for result in results:
                if isinstance(result, BaseException):
                    raise result

    async def _provide_template(self, api: Api, manifests: Manifests, **query: str) -> None:
        """It is never taken back, since another job may have come to use it meanwhile."""
        if manifests.claim_template:
            path = f"/apis/resource.k8s.io/v1/namespaces/{self._namespace}/resourceclaimtemplates"
            with contextlib.suppress(_Exists):
                await _create(api, path, manifests.claim_template, **query)

    async def _create_one(self, api: Api, objects: Objects) -> str:
        """Return the uid of the Job. It owns its Service, so that the two are deleted together."""
        self._attempted.append(objects.name)
        try:
            job = await _create(api, self._jobs_path, objects.job)
        except UserError:
            self._attempted.remove(objects.name)  # A Job of that name would be someone else's.
            raise
        uid: str = job["metadata"]["uid"]
        if objects.service:
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": objects.name, "uid": uid}
            metadata = objects.service["metadata"] | {"ownerReferences": [owner]}
            await _create(api, self._services_path, objects.service | {"metadata": metadata})
        return uid

    async def _take_back(self, api: Api) -> bool:
        """Delete the last first, or each would start in the place of the one before."""
        names, self._attempted = self._attempted[::-1], []

        async def delete(name: str) -> bool:
            try:
                await api.send("DELETE", f"{self._jobs_path}/{name}", _DELETION)
            except ApiError as error:
                return error.status == 404
            return True

        for start in range(0, len(names), _WRITTEN_AT_ONCE):
            if not all(await asyncio.gather(*map(delete, names[start : start + _WRITTEN_AT_ONCE]))):
                return False
        return True


def _judgement_of(job: Document, rules: Policy | None) -> str:
    admitted = admitted_as(job, rules)
    if admitted is None:
        return "Its team, tier and start are judged once it exists."
    limit = f", limited to {show_duration(admitted.time_limit)}" if admitted.time_limit else ""
    return f"It would run for team {admitted.team}, in tier {admitted.tier}{limit}."


async def _create(api: Api, path: str, body: Document, **query: str) -> Document:
    """Create an object. A UserError says that it was refused, and so does not exist."""
    try:
        created: Document = json.loads(await api.create(path, body, **_STRICTLY, **query))
    except ApiError as error:
        if error.is_transient:
            raise
        message = f"the cluster refuses the {body['kind']}: {one_line(str(error)).rstrip('.')}."
        if error.is_denied_by_rbac:
            raise UserError(f"{message} Ask for that right.", NOT_ALLOWED) from None
        raise (_Exists if error.status == 409 else UserError)(message) from None
    return created
