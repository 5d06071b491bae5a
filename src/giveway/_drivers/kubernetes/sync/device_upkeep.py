"""This module brings pods, nodes and claims into agreement, since each depends on the others.

A pod's new kind of request adds offers to nodes. A node's new devices change what its claims hold.
And a claim's state says what the pods that name it have to ask for.
"""

import time
from collections.abc import Mapping

from giveway._drivers.kubernetes.sync.desired_jobs import PodJob
from giveway._drivers.kubernetes.sync.devices.claim_cache import ClaimCache
from giveway._drivers.kubernetes.sync.devices.fleet_means import MEANS_KEY
from giveway._drivers.kubernetes.sync.node_cache import NodeCache, NodeChanges
from giveway._drivers.kubernetes.sync.pod_cache import PodCache
from giveway._kube.client.informer import ObjectKey
from giveway._kube.objects.meta import Object
from giveway._policy.schema import Policy
from giveway._service.job_sync import JobSync

_ASK_FOR_SELECTORS_EVERY = 0.05
_LONGEST_FIRST_WAIT = 3.0
_FORGET_REQUESTS_EVERY = 60.0


class DeviceUpkeep:
    """This does the part of each step that ends with no stale pod and no claim to review."""

    def __init__(
        self, claims: ClaimCache, pods: PodCache, nodes: NodeCache, jobs: JobSync[PodJob]
    ) -> None:
        self._claims = claims
        self._pods = pods
        self._nodes = nodes
        self._jobs = jobs
        self._stale_nodes: set[str] = set()
        self._is_first_step = True
        self._forgot_at = 0.0
        self._unread: set[ObjectKey] = set()

    def apply_changes(self, changes: Mapping[ObjectKey, Object | None]) -> None:
        """Take in the informers' changes. This comes before the nodes do."""
        if self._claims.apply_changes(changes):
            self._pods.mark_all_stale()
            self._stale_nodes.update(self._nodes.by_name)

    def next_wake(self, now: float) -> float | None:
        return now + _ASK_FOR_SELECTORS_EVERY if self._claims.offers.is_busy else None

    def parse_pods(self, node_changes: NodeChanges, policy: Policy, now: float) -> None:
        """Parse the stale pods, and add to `node_changes` what they and the slices change."""
        claims, pods = self._claims, self._pods
        # A preemptor that is missing from the first step would have its victims' notices withdrawn.
        wait_until = time.monotonic() + _LONGEST_FIRST_WAIT if self._is_first_step else 0.0
        self._is_first_step = False
        self._update_nodes(node_changes)
        while True:
            pods.parse_stale()
            if not claims.is_in_use:
                return
            self._update_nodes(node_changes)
            if claims.by_name:
                claims.note_groups(pods.dirty)
                self.review_claims(policy, now)
            if pods.has_stale or self._stale_nodes:
                continue
            if not claims.offers.is_busy or time.monotonic() >= wait_until:
                break
            time.sleep(_ASK_FOR_SELECTORS_EVERY)
        if now >= self._forgot_at + _FORGET_REQUESTS_EVERY:
            self._forgot_at = now
            self._forget_unused_requests()
            claims.offers.retry_selectors()

    def _forget_unused_requests(self) -> None:
        """A kind of request outlasts its last pod a while, as a place may be kept for the next."""
        unread_before, self._unread = self._unread, set()

        def is_kept(key: ObjectKey) -> bool:
            if self._pods.is_read(key):
                return True
            if key in unread_before:
                return False
            self._unread.add(key)
            return True

        self._claims.offers.keep_only(is_kept)

    def review_claims(self, policy: Policy, now: float) -> None:
        review = self._claims.review(policy, now)
        if review.stale:
            self._pods.mark_stale(review.stale)
        for group in review.dirty:
            self._pods.mark_dirty(group)
        self._stale_nodes.update(filter(self._nodes.depends_on_claims, review.nodes))

    def _update_nodes(self, node_changes: NodeChanges) -> None:
        """Give the nodes their present offers, and have the jobs on rebuilt nodes sent again."""
        if self._claims.is_in_use:
            changes = self._claims.offers.take_changes()
            self._pods.mark_readers_stale(changes.keys)
            self._nodes.update(changes.nodes | self._stale_nodes, node_changes)
            self._stale_nodes.clear()
            self._claims.note_nodes(changes.nodes)
        if self._pods.is_read(MEANS_KEY) and self._claims.means.take_change():
            self._pods.mark_readers_stale([MEANS_KEY])
        if rebuilt := node_changes.take_rebuilt_nodes():
            self._jobs.resend(self._claims.note_nodes(rebuilt))
            affected = self._pods.invalidate_nodes(rebuilt)
            self._jobs.resend(info.job_id for info in affected if info.job_id)
