"""The driver's work grows in step with a workload's pods. It is counted in calls, and not timed."""

import asyncio
import cProfile
import pstats

import msgspec
import pytest

from giveway._drivers.kubernetes.driver import WATCHED, KubernetesDriver
from giveway._drivers.kubernetes.execute.owner_stops import OwnerStopper
from giveway._drivers.kubernetes.sync.restart_history import RestartHistory
from giveway._kube.client.informer import InformerCache
from giveway._kube.objects.batch import JOBS
from giveway._kube.objects.kinds import PODS
from giveway._kube.stored.binding_record import BindingRecord, Signer
from giveway._model.events import Stopping
from giveway._model.reasons import Cancelled
from giveway._service.policy_file import PolicyFile


class Scene:
    """This is a driver whose objects are put straight into its cache."""

    def __init__(self):
        self.informers = InformerCache(None, WATCHED)
        signer = Signer(b"key", 0)
        self.driver = KubernetesDriver(self.informers, PolicyFile(None), signer, RestartHistory())

    def _store(self, kind, name, metadata, **fields):
        metadata = {"name": name, "uid": name, "namespace": "a"} | metadata
        found = msgspec.convert({"metadata": metadata} | fields, kind.type)
        self.informers.store(kind, found, gone=False)

    def job(self, name, pods, after="", **status):
        keys = {"annotations": {"giveway.dev/after": after}}
        self._store(JOBS, name, keys, spec={"parallelism": pods}, status=status)
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
        owned = {"ownerReferences": [owner | {"controller": True}]}
        spec = {"schedulerName": "giveway", "containers": [{"name": "main"}]}
        for number in range(pods):
            self._store(PODS, f"{name}-{number}", owned, spec=spec)

    def step(self):
        self.driver.take_events(self.driver.clock.now())

    def calls_when_it_ends(self, name):
        self.step()
        self.job(name, 0, conditions=[{"type": "Complete", "status": "True"}])
        with cProfile.Profile() as profile:
            self.step()
        return pstats.Stats(profile).total_calls


def a_jobs_pods_wait_for_two_others(size):
    scene = Scene()
    scene.job("one", 0)
    scene.job("two", 0)
    scene.job("large", 8 * size, after="one two")
    calls = scene.calls_when_it_ends("one")
    assert {job.event.gate.after for job in scene.driver.jobs.known.values()} == {("two",)}
    return calls


def many_jobs_wait_for_as_many(size):
    scene = Scene()
    names = [f"first{number}" for number in range(size)]
    for name in names:
        scene.job(name, 0)
        scene.job(f"after-{name}", 1, after=" ".join(names))
    calls = scene.calls_when_it_ends(names[0])
    assert {job.event.gate.after for job in scene.driver.jobs.known.values()} == {tuple(names[1:])}
    return calls


def a_jobs_pods_wait_out_each_others_notice(size):
    scene = Scene()
    scene.job("large", size)
    scene.step()
    pods = list(scene.driver.pods.by_id.values())
    reason = Cancelled("ana")
    for info in pods:
        info.record = BindingRecord(
            attributes=info.attributes, submitted_at=0, started_at=0, stopping=Stopping(reason, 0)
        )
        info.being_evicted = info is not pods[-1]
    stopper = OwnerStopper(None, scene.driver, None, None, None, None)

    async def take_one_look():
        stops = [asyncio.create_task(stopper.stop([info], reason)) for info in pods[:-1]]
        for _ in range(3):
            await asyncio.sleep(0)
        assert not any(stop.done() for stop in stops)

    with cProfile.Profile() as profile:
        asyncio.run(take_one_look())
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    "calls_when",
    [
        a_jobs_pods_wait_for_two_others,
        many_jobs_wait_for_as_many,
        a_jobs_pods_wait_out_each_others_notice,
    ],
)
def test_four_times_the_pods_take_about_four_times_the_work(calls_when):
    assert calls_when(120) < 4.5 * calls_when(30)
