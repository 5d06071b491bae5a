"""This module stands in for many kubelets, and checks that no node is over-committed."""

import contextlib
import http.client
import json
import queue
import socket
import threading
import time

from tests.drivers.kubernetes.harness.client import Refused, path_of

GPU = "nvidia.com/gpu"
_TROUBLE = (OSError, ValueError, Refused, http.client.HTTPException)


def gpus_of(pod):
    limits = (each.get("resources", {}).get("limits", {}) for each in pod["spec"]["containers"])
    return sum(int(each.get(GPU, 0)) for each in limits)


def holds_a_place(pod):
    return "nodeName" in pod["spec"] and pod["status"].get("phase") not in ("Succeeded", "Failed")


class Kubelets:
    """This starts bound pods and ends deleted ones. `history` has every version of every pod."""

    def __init__(self, api):
        self._api = api
        self.capacity = {}
        self.pods = {}
        self.history = []
        self.over_commits = []
        self.lingering = set()
        """Names of pods that do not exit when they are deleted."""
        self.rejecting = set()
        self.runtime = None
        """A Runtime, if pods' commands are really to run."""
        self._work = queue.Queue()
        self._stopped = False
        self._connection = None
        self._threads = [threading.Thread(target=t, daemon=True) for t in (self._watch, self._act)]
        for thread in self._threads:
            thread.start()

    def stop(self):
        self._stopped = True
        self._work.put(None)
        while self._threads[0].is_alive():
            with contextlib.suppress(AttributeError, OSError):
                self._connection.sock.shutdown(socket.SHUT_RDWR)
            self._threads[0].join(0.05)
        self._threads[1].join()

    def let_go(self, name):
        self.lingering.discard(name)
        for uid in list(self.pods):
            self._work.put(uid)

    def _watch(self):
        while not self._stopped:
            with contextlib.suppress(*_TROUBLE):
                listed = self._api.call("GET", path_of("pods"))
                self.pods = {pod["metadata"]["uid"]: pod for pod in listed["items"]}
                for pod in listed["items"]:
                    self._see("ADDED", pod)
                self._connection = self._api.connect()
                query = f"?watch=1&resourceVersion={listed['metadata']['resourceVersion']}"
                self._connection.request("GET", path_of("pods") + query, None, self._api.headers)
                with contextlib.closing(self._connection):
                    for event in map(json.loads, self._connection.getresponse()):
                        if event["type"] == "ERROR":
                            break
                        self._see(event["type"], event["object"])
            time.sleep(0.05)

    def _see(self, change, pod):
        uid = pod["metadata"]["uid"]
        node = pod["spec"].get("nodeName")
        pod["metadata"].pop("managedFields", None)
        self.history.append((change, pod))
        if change == "DELETED":
            self.pods.pop(uid, None)
            return
        newly_bound = node and "nodeName" not in self.pods.get(uid, {"spec": {}})["spec"]
        self.pods[uid] = pod
        if newly_bound or (node and change == "ADDED"):
            here = [
                p for p in self.pods.values() if holds_a_place(p) and p["spec"]["nodeName"] == node
            ]
            if sum(map(gpus_of, here)) > self.capacity.get(node, float("inf")):
                self.over_commits.append((node, [p["metadata"]["name"] for p in here]))
        if node:
            self._work.put(uid)

    def _act(self):
        while (uid := self._work.get()) and not self._stopped:
            try:
                if pod := self.pods.get(uid):
                    self._tend(pod)
            except _TROUBLE as error:
                if getattr(error, "status", None) not in (404, 422):
                    time.sleep(0.05)
                    self._work.put(uid)

    def _tend(self, pod):
        meta = pod["metadata"]
        node = pod["spec"].get("nodeName")
        path = path_of("pods", meta["namespace"], meta["name"])

        def report(**status):
            version = {"resourceVersion": meta["resourceVersion"]}
            self._api.patch(f"{path}/status", {"metadata": version, "status": status}, True)

        if not node or (meta["name"] in self.lingering and "deletionTimestamp" in meta):
            return
        if (runtime := self.runtime) and runtime.tend(pod):
            return
        if "deletionTimestamp" in meta:
            if holds_a_place(pod):
                report(phase="Failed", conditions=[{"type": "Ready", "status": "False"}])
            elif meta["deletionGracePeriodSeconds"]:
                self._api.delete(path, gracePeriodSeconds=0, preconditions={"uid": meta["uid"]})
        elif pod["status"]["phase"] == "Pending" and node in self.rejecting:
            report(phase="Failed", reason="UnexpectedAdmissionError", message="Pod was rejected")
        elif pod["status"]["phase"] == "Pending":
            report(phase="Running", conditions=[{"type": "Ready", "status": "True"}])
