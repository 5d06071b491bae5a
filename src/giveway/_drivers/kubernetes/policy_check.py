"""This module tells in advance whether a cluster's scheduler would refuse a policy."""

import asyncio
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from giveway._drivers.kubernetes.declared.listing import declarations_of, list_nodes, list_objects
from giveway._kube.client.api import Api, ApiError
from giveway._kube.client.credentials import Credentials
from giveway._kube.client.informer import list_pages
from giveway._kube.client.kubeconfig import ClusterConfig
from giveway._kube.objects.core import Pod
from giveway._kube.objects.kinds import PODS
from giveway._kube.objects.teams import RESERVATIONS, TEAMS
from giveway._kube.stored.binding_record import RECORD, peek
from giveway._kube.stored.state_store import LAST_GOOD_POLICY, STATE, StateStore
from giveway._model.resources import Node
from giveway._policy.advice import dropped_tier_problem
from giveway._policy.calendar_advice import trace_clock_problem
from giveway._policy.clashes import new_clash
from giveway._policy.declared.combining import Combined, Declaration, accepted_reservations, combine
from giveway._policy.load import parse_policy, read_policy_bytes
from giveway._policy.schema import Policy
from giveway._protocol.errors import UserError
from giveway._service.policy_file import is_blank
from giveway._text import decode_text


class Checked(NamedTuple):
    """This is a cluster's nodes, and what a policy file amounts to with its objects."""

    nodes: list[Node]
    combined: Combined
    unread: str | None
    """Why the Team and Reservation objects could not be read, if they could not."""


def check_in_cluster(path: Path, policy: Policy, cluster: ClusterConfig, namespace: str) -> Checked:
    """Raise UserError if the leader would refuse a valid policy."""
    return asyncio.run(_check(path, policy, cluster, namespace))


async def _check(path: Path, policy: Policy, cluster: ClusterConfig, namespace: str) -> Checked:
    async with Api(Credentials(cluster)) as api:
        try:
            old = await _policy_in_force(api, namespace)
            nodes = await list_nodes(api)
            drops_a_tier = any(not policy.tier(tier.name) for tier in old.tiers)
            tiers_in_use = await _tiers_in_use(api) if drops_a_tier else {}
            teams, reservations, unread = await _declarations(api)
        except ApiError as error:
            raise api.explain(error) from None
    text = decode_text(read_policy_bytes(path))
    if policy != old and is_blank(text):
        raise UserError(f"{path} is empty. To go back to the defaults, write {{}} in it.")
    others = accepted_reservations(reservations)
    now = time.time()
    problem = (
        trace_clock_problem(policy)
        or dropped_tier_problem(old, policy, tiers_in_use)
        or new_clash(others | old.reservations, others | policy.reservations, nodes, now)
    )
    if problem:
        raise UserError(f"{path}: {problem}")
    return Checked(nodes, combine(policy, text, teams, reservations, nodes, now), unread)


async def _declarations(api: Api) -> tuple[list[Declaration], list[Declaration], str | None]:
    try:
        teams, reservations = [await list_objects(api, kind) for kind in (TEAMS, RESERVATIONS)]
    except ApiError as error:
        # The chart's check runs with the last release's rights, which may not include this one.
        if error.status != 403:
            raise
        return [], [], str(api.explain(error))
    return declarations_of(teams, {}), declarations_of(reservations, {}), None


async def _policy_in_force(api: Api, namespace: str) -> Policy:
    try:
        stored = await StateStore(api, namespace).read(STATE)
    except ApiError as error:
        # In shadow mode nothing is in force, and the chart grants no right to look.
        if error.status != 403:
            raise
        stored = {}
    return parse_policy(stored.get(LAST_GOOD_POLICY, ""))


async def _tiers_in_use(api: Api) -> dict[str, str]:
    tiers = {}
    async for page in list_pages(api, PODS.paths()[0]):
        for raw in page.items or ():
            pod = msgspec.json.decode(raw, type=Pod)
            record = peek(pod.metadata.annotations.get(RECORD, ""))
            if record and pod.spec.node_name and not pod.has_ended:
                tiers[pod.id] = record.attributes.tier
    return tiers
