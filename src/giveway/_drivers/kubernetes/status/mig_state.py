"""This module lists the nodes that can be partitioned with MIG, and the slices that pods wait for.

`giveway mig-plan` plans layouts from this, which it reads in the status.
"""

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.mig.survey import (
    capable_nodes,
    describe_node,
    is_whole,
    restriction_to,
)
from giveway._drivers.kubernetes.status.calendar import nodes_about_to_be_reserved
from giveway._engine import MigState
from giveway._model.events import Adopted
from giveway._model.resources import Task
from giveway._protocol.status import BookingStatus
from giveway._service.mig_needs import waiting_needs

# The description has to fit in the status ConfigMap, beside the jobs.
_MAX_NODES = 100


def mig_state(driver: KubernetesDriver, calendar: list[BookingStatus]) -> MigState:
    capable = capable_nodes(driver.nodes.by_name)
    running = _gpu_tasks_by_node(driver) if capable else {}
    # If some must be left out, idle and partitioned nodes are the most useful to a plan.
    names = sorted(capable, key=lambda name: (name in running, is_whole(capable[name]), name))
    listed = [capable[name] for name in names[:_MAX_NODES]]
    # These look idle, but slices made there would not serve the jobs that wait now.
    booked = nodes_about_to_be_reserved(calendar, driver.clock.now() + driver.loop.date_ahead)
    booked.update(name for each in calendar if each["has_begun"] for name in each["devices"])
    records = driver.mig.by_node
    nodes = (describe_node(n, records.get(n.name), running.get(n.name, ())) for n in listed)
    return MigState(tuple(nodes), waiting_needs(driver.engine, restriction_to(listed, booked)))


def _gpu_tasks_by_node(driver: KubernetesDriver) -> dict[str, list[Task]]:
    tasks: dict[str, list[Task]] = {}
    for desired in driver.jobs.known.values():
        if not isinstance(desired.event, Adopted):
            continue
        for binding in desired.event.placement:
            if binding.task.devices:
                tasks.setdefault(binding.node, []).append(binding.task)
    return tasks
