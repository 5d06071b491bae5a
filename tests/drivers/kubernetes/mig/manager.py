"""This stands in for NVIDIA's mig-manager 0.15 and the device plugin, on one node.

It takes the steps of mig-parted's pkg/mig/reconfigure, and shares no code with the product.
"""

import threading
from collections import Counter

from ruamel.yaml import YAML

from tests.drivers.kubernetes.harness.client import path_of
from tests.drivers.kubernetes.harness.kubelets import GPU, holds_a_place

CONFIG = "nvidia.com/mig.config"
STATE = "nvidia.com/mig.config.state"
PRODUCT = "NVIDIA-H100-80GB-HBM3"
CONFIG_MAP = path_of("configmaps", "default", "mig-config")
STOCK = """\
version: v1
mig-configs:
  # The operator's default.
  all-disabled:
    - devices: all
      mig-enabled: false
  all-3g.40gb:
    - devices: all
      mig-enabled: true
      mig-devices:
        "3g.40gb": 2
"""


class MigManager:
    """A test steers it by `mishaps`, and holds it up by clearing one of its three Events."""

    def __init__(self, cluster, cards=2, strategy="mixed", config="all-disabled"):
        self._cluster = cluster
        self._api = cluster.api
        self._strategy = strategy
        self.name = f"n{len(cluster.kubelets.capacity)}"
        self._path = path_of("nodes", name=self.name)
        self._file = STOCK
        self.cards = [None] * cards
        self.cards = self._layout_named(config)
        self.runs = []
        """Each configuration that it was asked for, with how that went."""
        self.mishaps = []
        """For the next runs that get so far: "fail" half-way, or "stick" at pending."""
        self.was_asked_while_busy = False
        self.sees_config_map, self.may_cut, self.plugin_may_start = (
            threading.Event() for _ in range(3)
        )
        for event in (self.sees_config_map, self.may_cut, self.plugin_may_start):
            event.set()
        self._last_read = config
        self._has_restarted_clients = False
        self._is_paused = False
        self._offered = None
        self._resources = {GPU}
        labels = {
            CONFIG: config,
            STATE: "success",
            "nvidia.com/mig.strategy": strategy,
            "nvidia.com/gpu.deploy.mig-manager": "true",
        }
        cluster.add_nodes(1, self.cards.count(None), labels=labels)
        self._run_plugin()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def stop(self):
        self._stopped.set()
        self.may_cut.set()
        self._thread.join()

    def restart(self):
        """A new process applies whatever the label says."""
        self._has_restarted_clients = False
        self._last_read = None

    @property
    def labels(self):
        return self._api.get(self._path)["metadata"]["labels"]

    def _work(self):
        while not self._stopped.wait(0.1):
            wanted = self.labels.get(CONFIG)
            if wanted and wanted != self._last_read:
                self._last_read = wanted
                self.runs.append((wanted, self._reconfigure(wanted)))
            if self.plugin_may_start.is_set():
                self._run_plugin()

    def _reconfigure(self, name):
        if self.sees_config_map.is_set():
            self._file = self._api.get(CONFIG_MAP)["data"]["config.yaml"]
        layout = self._layout_named(name)
        if layout is None:
            return self._finish("failed")
        if layout == self.cards:
            return self._finish("success")
        self._label({STATE: "pending"})
        self._is_paused = True
        self._run_plugin()
        self.may_cut.wait()
        mishap = self.mishaps.pop(0) if self.mishaps else None
        if mishap == "stick":
            return "pending"
        if self._is_in_use():
            self.was_asked_while_busy = True
            return self._finish("failed")
        if mishap == "fail":
            self.cards[0] = {}
            return self._finish("failed")
        self.cards = layout
        self._has_restarted_clients = True
        self._is_paused = False
        return self._finish("success")

    def _finish(self, state):
        # In the source this is a global, so after one success no failure starts the plugin again.
        if not self._has_restarted_clients:
            self._is_paused = False
        self._label({STATE: state})
        return state

    def _layout_named(self, name):
        entries = YAML(typ="safe").load(self._file)["mig-configs"].get(name)
        if entries is None:
            return None
        layout = list(self.cards)
        for entry in entries:
            for number in range(len(layout)) if entry["devices"] == "all" else entry["devices"]:
                layout[number] = entry["mig-devices"] if entry["mig-enabled"] else None
        return layout

    def _is_in_use(self):
        return any(
            name.startswith("nvidia.com/")
            for pod in self._api.items("pods", query=f"fieldSelector=spec.nodeName={self.name}")
            if holds_a_place(pod)
            for name in pod["spec"]["containers"][0]["resources"].get("limits", {})
        )

    def _label(self, labels):
        self._api.patch(self._path, {"metadata": {"labels": labels}})

    def _run_plugin(self):
        """As a kubelet does for some minutes, keep the capacity of a resource that has gone."""
        slices = sum((Counter(card) for card in self.cards), Counter())
        offered = {GPU: self.cards.count(None)}
        product, count = PRODUCT, len(self.cards)
        if self._strategy == "mixed":
            offered |= {f"nvidia.com/mig-{name}": amount for name, amount in slices.items()}
        elif len(slices) == 1 and not offered[GPU]:
            [(profile, count)] = slices.items()
            offered, product = {GPU: count}, f"{PRODUCT}-MIG-{profile}"
        elif slices:
            offered, product, count = {}, f"{PRODUCT}-MIG-INVALID", 0
        offered = {} if self._is_paused else {key: n for key, n in offered.items() if n}
        if offered == self._offered:
            return
        self._offered = offered
        self._resources |= offered.keys()
        self._cluster.kubelets.capacity[self.name] = offered.get(GPU, 0)
        status = {
            "capacity": {name: str(amount) for name, amount in offered.items()},
            "allocatable": {name: str(offered.get(name, 0)) for name in self._resources},
        }
        self._api.patch(f"{self._path}/status", {"status": status})
        if offered:
            self._label({f"{GPU}.product": product, f"{GPU}.count": str(count)})
