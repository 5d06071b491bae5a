"""This module runs one replica: it stands by, leads while it has the lease, and then stops."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._drivers.kubernetes.driver import WATCHED
from giveway._drivers.kubernetes.health import answering_probes
from giveway._drivers.kubernetes.leader import ReplicaContext, lead
from giveway._drivers.kubernetes.lease import LeaderElector
from giveway._drivers.kubernetes.shadow.server import run_in_shadow
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._kube.stored.state_store import LAST_GOOD_POLICY, STATE, StateStore
from giveway._kube.translate.resources import RESERVATION_TAINT, STATUS_TAINT
from giveway._protocol.errors import UserError
from giveway._service.listening import Address, listening
from giveway._service.monitoring import Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.signals import stop_on_signals
from giveway._sources.telemetry.prometheus import PrometheusAccess

log = logging.getLogger(__name__)

_POLL_EVERY = 0.05
_FIRST_ANSWER_WITHIN = 30.0


class Options(NamedTuple):
    """These are the flags of `giveway serve --kubernetes`."""

    cluster: ClusterConfig
    namespace: str
    policy: Path | None
    shadow: bool
    lease_seconds: int
    health: Address | None
    reports: Address | None
    """Where to listen for pods' reports of their checkpoints."""
    reports_url: str | None
    """How pods reach that address."""
    sinks: Sinks
    prometheus: PrometheusAccess | None
    status_taint: bool
    mig_config: str | None
    """The ConfigMap that NVIDIA's mig-manager reads, as NAMESPACE/NAME."""


def serve(options: Options) -> None:
    asyncio.run(_serve(options))


async def _serve(options: Options) -> None:
    credentials = Credentials(options.cluster)
    async with Api(credentials) as reader:
        # A wrong policy, address or right should be an error now, and not a server that idles.
        policy_file = await _load_policy(reader, options)
        await _check_access(reader)
        stopping = stop_on_signals()
        if options.shadow:
            log.info("in shadow mode on %s: nothing will be changed", reader.address)
            async with answering_probes(options.health, lambda: True):
                await run_in_shadow(
                    reader,
                    options.cluster,
                    policy_file,
                    options.sinks,
                    options.prometheus,
                    stopping,
                )
            return
        await _run_replica(reader, credentials, options, stopping)
    log.info("stopped")


async def _load_policy(reader: Api, options: Options) -> PolicyFile:
    """Load the policy file, or else the last good policy that a leader has stored."""
    try:
        return PolicyFile(options.policy)
    except UserError:
        if options.shadow:
            raise
    stored = {}
    with contextlib.suppress(ApiError):
        stored = await StateStore(reader, options.namespace).read(STATE)
    return PolicyFile(options.policy, last_good=stored.get(LAST_GOOD_POLICY) or None)


async def _check_access(reader: Api) -> None:
    """Raise a UserError unless every kind that the scheduler needs can be listed."""
    try:
        for kind in WATCHED:
            if not kind.optional:
                await reader.get(kind.paths()[0], {"limit": "1"}, _FIRST_ANSWER_WITHIN)
    except ApiError as error:
        raise reader.explain(error) from None


async def _run_replica(
    reader: Api, credentials: Credentials, options: Options, stopping: asyncio.Event
) -> None:
    elector = LeaderElector(credentials, options.namespace, options.lease_seconds)
    endpoint = CheckpointEndpoint(options.reports_url)
    taint_key = STATUS_TAINT if options.status_taint else RESERVATION_TAINT
    replica = ReplicaContext(
        options.namespace,
        options.policy,
        endpoint,
        options.sinks,
        options.prometheus,
        taint_key,
        options.mig_config,
    )
    async with (
        answering_probes(options.health, elector.is_alive),
        listening("--reports", options.reports, endpoint.application()),
        options.sinks.metrics(lambda: replica.monitoring),
    ):
        elector.start()
        log.info("standing by on %s, as %s", reader.address, elector.identity)
        can_release = False
        try:
            can_release = await _lead_when_elected(reader, credentials, elector, replica, stopping)
        finally:
            await elector.stop(release=can_release)


async def _lead_when_elected(
    reader: Api,
    credentials: Credentials,
    elector: LeaderElector,
    replica: ReplicaContext,
    stopping: asyncio.Event,
) -> bool:
    """Lead for each term that is ours until `stopping`. Say whether the lease can be released."""
    while not stopping.is_set():
        if not elector.is_alive():
            raise RuntimeError("the thread that renews the lease has died")
        error = elector.error
        if not elector.has_reached_lease and error and error.status == 403:
            raise reader.explain(error)
        term = elector.term
        if term is None:
            await asyncio.sleep(_POLL_EVERY)
            continue
        log.info("leading")
        async with Api(credentials, elector.write_guard(term)) as api:
            leading = asyncio.create_task(lead(api, replica, stopping))
            while elector.term == term and elector.is_alive() and not leading.done():
                await asyncio.wait([leading], timeout=_POLL_EVERY)
            if leading.done():
                return leading.result()
            leading.cancel()
            await asyncio.wait([leading])
        log.warning("another replica has taken the lease; standing by")
    return True
