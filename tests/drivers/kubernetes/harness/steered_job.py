"""This module makes Jobs that a test steers as a user would, by the keys on the Job itself."""

import json

from tests.drivers.kubernetes.harness import manifests
from tests.drivers.kubernetes.harness.client import path_of
from tests.support import eventually


def _annotations(keys):
    return {f"giveway.dev/{key.replace('_', '-')}": value for key, value in keys.items()}


class SteeredJob:
    """This is a Job that the real controller runs, and that its first failed pod would end."""

    def __init__(self, cluster, name, gpus=1, pods=1, spec=None, template=None, **keys):
        self._cluster = cluster
        self.name = name
        fields = {"labels": {"app": name}} | (template or {})
        body = manifests.job(name, pods, forgiving=False, gpus=gpus, **fields)
        body["metadata"]["annotations"] = _annotations(keys)
        body["spec"] |= {"backoffLimit": 0} | (spec or {})
        cluster.create("jobs", body)
        self.path = path_of("jobs", cluster.namespace(), name)

    def read(self):
        return self._cluster.api.get(self.path)

    def set(self, **keys):
        self._cluster.api.patch(self.path, {"metadata": {"annotations": _annotations(keys)}})
        return self

    def pods(self, count):
        return self._cluster.pods(count, app=self.name)

    @property
    def pod(self):
        return self.pods(1)[0]

    @property
    def ending(self):
        annotations = self.read()["metadata"].get("annotations", {})
        return json.loads(annotations.get("giveway.dev/ended", "null"))

    def has_ended(self, kind):
        eventually(lambda: self.ending, f"{self.name} to end")
        assert kind in self.ending["reason"].values()
        self._has_no_pods()
        assert self.read()["spec"]["suspend"]
        assert not self.read()["status"].get("failed")
        return self

    def delete(self):
        self._cluster.api.delete(self.path, propagationPolicy="Background")
        self._has_no_pods()
        return self

    def _has_no_pods(self):
        api, namespace = self._cluster.api, self._cluster.namespace()
        selector = f"labelSelector=app={self.name}"
        eventually(lambda: not api.items("pods", namespace, selector), "the Job's pods to go")


def sweep(cluster, name, size, gpus=1, **keys):
    keys |= {"sweep": name, "tasks": f"1-{size}"}
    numbers = range(1, size + 1)
    return [SteeredJob(cluster, f"{name}-{n}", gpus, task=str(n), **keys) for n in numbers]
