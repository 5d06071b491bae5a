"""These are small histories on one node of 8 GPUs, for which the best policy is known."""

from giveway._policy.load import parse_policy
from giveway.whatif._comparison import Comparison, ComparisonOptions
from giveway.whatif._inputs import fleet_for, read_history
from tests.manual.pages import block

HEADER = "team,tier,submit,duration,gpus,checkpoint"
ROUND = 7200

SLOW_TO_PREEMPT = """\
# Agreed with the lab.
tiers:
  critical: {teams: []}
teams:
  lab: {guarantee: 8, limit: 8}  # All of it.
preemption:
  min_runtime: 1h  # Let runs settle.
  grace: 3m
"""

OLD_RULES = block("policy", "over_time: false", language="yaml")
"""The rules of version 0.1.0."""


def rounds(numbers, short_jobs_after=180):
    """Yield an experiment that saves, and then short jobs that need its GPUs.

    They come 3 minutes after it, so a long min_runtime makes them wait for all of it.
    """
    for number in numbers:
        yield f"lab,experiment,{number * ROUND},3000,8,on-notice"
        for _ in range(3):
            yield f"lab,standard,{number * ROUND + short_jobs_after},60,2,never"


def csv_of(*rows):
    return "\n".join([HEADER, *rows])


def scenario_of(history_file, policy="", nodes="1x8"):
    history = read_history(history_file)
    policies = {"giveway": parse_policy(policy)}
    return Comparison(history, fleet_for(history, nodes), policies, ComparisonOptions()).scenario
