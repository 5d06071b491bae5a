"""This module shows which nodes have GPUs that their device plugin no longer offers."""

from giveway._drivers.kubernetes.background_writer import BackgroundWriter
from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._kube.objects.kinds import NODES
from giveway._protocol.units import count_of

_MAX_LISTED = 10


def failed_gpu_problems(driver: KubernetesDriver) -> list[str]:
    names = sorted(driver.nodes.failed_devices)
    problems = [f"on node {name}, {_describe(driver, name)}" for name in names[:_MAX_LISTED]]
    if len(names) > _MAX_LISTED:
        problems.append(f"GPUs have failed on {count_of(len(names) - _MAX_LISTED, 'more node')}.")
    return problems


def _describe(driver: KubernetesDriver, name: str) -> str:
    failed = driver.nodes.failed_devices[name]
    total = len(driver.nodes.by_name[name].devices)
    return (
        f"{failed} of {count_of(total, 'GPU')} {'has' if failed == 1 else 'have'} failed: "
        "the node's capacity is more than its device plugin offers."
    )


class FailureAnnouncer:
    """This gives a node an Event whenever its number of failed GPUs changes."""

    def __init__(self, driver: KubernetesDriver, writer: BackgroundWriter) -> None:
        self._driver = driver
        self._writer = writer
        self._announced: dict[str, int] = {}

    def update(self) -> None:
        failed = self._driver.nodes.failed_devices
        for name in failed.keys() | self._announced.keys():
            node = self._driver.informers.get(NODES, "", name)
            if node is None or failed.get(name) == self._announced.get(name):
                continue
            if name in failed:
                self._writer.event(node, "GpuFailed", _describe(self._driver, name), warning=True)
            else:
                self._writer.event(node, "GpuRecovered", "All of its GPUs are offered again.")
        self._announced = dict(failed)
