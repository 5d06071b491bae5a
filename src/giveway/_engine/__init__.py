"""The engine decides who runs, who waits and who is preempted.

Events and the time go in, and decisions come out. It has no I/O, no clock and no randomness, so
the same events always give the same decisions. docs/cycle.md explains how it works.

This module is the engine's facade: code outside the engine imports these names, and no others.
"""

from giveway._engine.base.job_info import ALLOCATED, Phase
from giveway._engine.base.timers import Timers, earliest
from giveway._engine.baselines import BaselineName, baseline, nodes_to_hold
from giveway._engine.cluster.node_filter import NodeFilter
from giveway._engine.cluster.resources import Resources
from giveway._engine.engine import Engine, Scheduler
from giveway._engine.job_views import JobBrief, JobView
from giveway._engine.lifecycle.stopping import STUCK_AFTER, goes_on_at_limit
from giveway._engine.mig_plan import (
    MigCard,
    MigNeed,
    MigNode,
    MigState,
    MigStrategy,
    NodePlan,
    plan_mig_layouts,
    plan_whole_cards,
    profiles_for,
)
from giveway._engine.quota.spend_limits import spend_limits_used
from giveway._engine.repartition.steps import devices_to_clear, mig_drain
from giveway._engine.snapshot import JobOutline, Snapshot

__all__ = [
    "ALLOCATED",
    "STUCK_AFTER",
    "BaselineName",
    "Engine",
    "JobBrief",
    "JobOutline",
    "JobView",
    "MigCard",
    "MigNeed",
    "MigNode",
    "MigState",
    "MigStrategy",
    "NodeFilter",
    "NodePlan",
    "Phase",
    "Resources",
    "Scheduler",
    "Snapshot",
    "Timers",
    "baseline",
    "devices_to_clear",
    "earliest",
    "goes_on_at_limit",
    "mig_drain",
    "nodes_to_hold",
    "plan_mig_layouts",
    "plan_whole_cards",
    "profiles_for",
    "spend_limits_used",
]
