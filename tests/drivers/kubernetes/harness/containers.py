"""This module runs a process as a pod's container, with a stand-in for its kubelet."""

import contextlib
import os
import subprocess
import threading
import time

from tests.support import eventually


def token_for(cluster, pod, audience="giveway"):
    bound = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
    audiences = [audience] if audience else []
    return cluster.plane.token_of(
        "default", pod.namespace, audiences=audiences, boundObjectRef=bound
    )


class Container(contextlib.AbstractContextManager):
    """This runs a command as if it were the pod's container."""

    def __init__(self, cluster, pod, command, **environment):
        self._cluster = cluster
        self.pod = pod.runs()
        self.exited_before_its_eviction = False
        self._folder = cluster.folder / pod.name
        self._folder.mkdir()
        cluster.kubelets.lingering.add(pod.name)
        (self._folder / "token").write_text(token_for(cluster, pod))
        self._project(pod.read())
        environment |= {
            "GIVEWAY_NOTICE_FILE": str(self._folder / "notice"),
            "GIVEWAY_CHECKPOINT_DIR": str(cluster.folder / "checkpoints"),
            "PYTHONUNBUFFERED": "1",
        }
        with (self._folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, env=os.environ | environment, stdout=log, stderr=log
            )
        self._tender = threading.Thread(target=self._tend)
        self._tender.start()

    def __exit__(self, *_):
        self.process.kill()
        self._tender.join()

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def prints(self, text, times=1):
        eventually(lambda: self.log.count(text) >= times, lambda: f"{text!r} in {self.log}")
        return self

    def _project(self, pod):
        for name in ("notice", "report-to"):
            text = pod["metadata"]["annotations"].get(f"giveway.dev/{name}", "")
            (self._folder / "new").write_text(text)
            (self._folder / "new").replace(self._folder / name)

    def _tend(self):
        evicted = False
        while self.process.poll() is None:
            if pod := self._cluster.kubelets.pods.get(self.pod.uid):
                self._project(pod)
                if not evicted and (evicted := "deletionTimestamp" in pod["metadata"]):
                    self.process.terminate()
            time.sleep(0.02)
        self.exited_before_its_eviction = not evicted
        self._cluster.kubelets.let_go(self.pod.name)
