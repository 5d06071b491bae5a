"""The Kubernetes server's life: campaign, lead while the lease is ours, and stop."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import NamedTuple

from giveway._drivers.kubernetes.checkpoints.endpoint import CheckpointEndpoint
from giveway._drivers.kubernetes.driver import WATCHED
from giveway._drivers.kubernetes.health import answering_probes
from giveway._drivers.kubernetes.leader import ReplicaContext, lead
from giveway._drivers.kubernetes.lease import Lease
from giveway._drivers.kubernetes.shadow import watch_in_shadow
from giveway._drivers.kubernetes.status.publisher import POLICY
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._kube.stored.state_store import STATE, StateStore
from giveway._protocol.errors import UserError
from giveway._service.listening import Address, listening
from giveway._service.monitoring import Sinks
from giveway._service.policy_file import PolicyFile
from giveway._service.signals import stop_on_signals
from giveway._sources.telemetry.prometheus import PrometheusAccess

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.05
_FIRST_ANSWER_WITHIN = 30.0


class Options(NamedTuple):
    target: ClusterConfig
    namespace: str
    policy: Path | None
    shadow: bool
    lease_seconds: int
    health: Address | None
    reports: Address | None
    reports_url: str | None
    outlets: Sinks
    prometheus: PrometheusAccess | None


def serve(options: Options) -> None:
    asyncio.run(_serve(options))


async def _serve(options: Options) -> None:
    credentials = Credentials(options.target)
    async with Api(credentials) as reader:
        try:
            policy = await _check_before_starting(reader, options)
        except ApiError as error:
            raise reader.explain(error) from None
        stopping = stop_on_signals()
        if options.shadow:
            log.info("in shadow mode on %s: nothing will be changed", reader.address)
            async with answering_probes(options.health, lambda: True):
                await watch_in_shadow(reader, policy, options.prometheus, stopping)
            return
        lease = Lease(credentials, options.namespace, options.lease_seconds)
        desk = CheckpointEndpoint(options.reports_url)
        office = ReplicaContext(
            options.namespace, options.policy, desk, options.outlets, options.prometheus
        )
        async with (
            answering_probes(options.health, lease.is_alive),
            listening("--reports", options.reports, desk.application()),
            options.outlets.metrics(lambda: office.overseer),
        ):
            lease.start()
            log.info("standing by on %s, as %s", reader.address, lease.identity)
            release = False
            try:
                release = await _campaign(reader, credentials, lease, office, stopping)
            finally:
                await lease.end(release=release)
    log.info("stopped")


async def _check_before_starting(api: Api, options: Options) -> PolicyFile:
    """So that a wrong address, right or policy is an error now, and not a server that idles."""
    try:
        policy, fault = PolicyFile(options.policy), None
    except UserError as error:
        if options.shadow:
            raise
        fault = error
    if fault:
        stored = {}
        with contextlib.suppress(ApiError):
            stored = await StateStore(api, options.namespace).read(STATE)
        policy = PolicyFile(options.policy, last_good=stored.get(POLICY) or None)
    for kind in WATCHED:
        if not kind.optional:
            await api.get(kind.paths()[0], {"limit": "1"}, _FIRST_ANSWER_WITHIN)
    return policy


async def _campaign(
    reader: Api,
    credentials: Credentials,
    lease: Lease,
    office: ReplicaContext,
    stopping: asyncio.Event,
) -> bool:
    """True if the lease can be handed over at once."""
    while not stopping.is_set():
        if not lease.is_alive():
            raise RuntimeError("the thread that renews the lease has died")
        if not lease.has_answered and lease.refusal and lease.refusal.status == 403:
            raise reader.explain(lease.refusal)
        if (term := lease.term) is None:
            await asyncio.sleep(_LOOK_EVERY)
            continue
        log.info("leading")
        async with Api(credentials, lease.guard(term)) as api:
            leading = asyncio.create_task(lead(api, office, stopping))
            while lease.term == term and lease.is_alive() and not leading.done():
                await asyncio.wait([leading], timeout=_LOOK_EVERY)
            if leading.done():
                return leading.result()
            leading.cancel()
            await asyncio.wait([leading])
        log.warning("another has taken the lease; standing by")
    return True
