"""This module works out the lines of slurm.conf, without which Slurm ignores most of a QOS."""

from collections.abc import Sequence

from giveway._policy import slurm
from giveway._policy.schema import Policy
from giveway._slurm.notice import OLD_PREEMPT_SETTING
from giveway.whatif._export.accounting import GPU, Settings, in_whole_minutes
from giveway.whatif._export.differences import Differences


def slurm_conf_of(policy: Policy, tracked: Sequence[str], differences: Differences) -> Settings:
    """Return the settings. `tracked` has the resources that limits and reservations name."""
    half_life = in_whole_minutes(policy.fair_share.half_life, "fair_share.half_life", differences)
    settings = {
        "AccountingStorageTRES": ",".join(tracked),
        "AccountingStorageEnforce": "associations,limits,qos",
        "PriorityType": "priority/multifactor",
        "PriorityWeightQOS": str(slurm.QOS_WEIGHT_PER_TIER * len(policy.tiers)),
        "PriorityWeightFairshare": str(slurm.FAIR_SHARE_WEIGHT),
        "PriorityWeightAge": str(slurm.AGE_WEIGHT),
        "PriorityDecayHalfLife": half_life,
    }
    if policy.preemption.enabled:
        # The older of the two settings for notice is the one that every release accepts.
        key, value = OLD_PREEMPT_SETTING
        settings |= {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE", key: value}
    return settings


BILLING_WEIGHTS = f"TRESBillingWeights={GPU}=1"
"""On a partition's line, this makes fair share count GPUs. Without it, Slurm counts CPUs."""
