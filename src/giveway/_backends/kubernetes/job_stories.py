"""This module tells what `giveway why` says of a Job or a sweep, as one machine would tell it."""

import contextlib
import time
from typing import cast

from giveway._backends.kubernetes.cluster import Cluster
from giveway._backends.kubernetes.pod_stories import Stories
from giveway._backends.kubernetes.published import Published
from giveway._backends.kubernetes.reports import Reports, runs_of, sum_up
from giveway._backends.kubernetes.states import STATES, trouble_of
from giveway._backends.kubernetes.targets import NoSuchJob, NotAnId, Target, numbers_of
from giveway._backends.kubernetes.watching import Watch
from giveway._backends.kubernetes.workloads import CHECKPOINT_DIR, WorkloadWithPods
from giveway._kube.client.api import ApiError
from giveway._kube.stored.ending import ENDED
from giveway._kube.translate.not_schedulable import NotSchedulable
from giveway._kube.translate.steering import task_of
from giveway._protocol.errors import UserError
from giveway._protocol.status import JobStory


async def story_of(cluster: Cluster, job_id: str, watch: Watch | None) -> JobStory:
    """Tell of anything that has an id. A watch of it remembers the pods that have gone."""
    api = cluster.session.api
    stories = Stories(cluster)
    try:
        target = watch.target if watch else await Watch(cluster, job_id).look()
    except (UserError, ApiError) as error:
        if isinstance(error, ApiError) and error.status != 403:
            raise
        try:  # It may be a gang or a pod that has gone, or this user may only get pods.
            return await stories.why(api, job_id)
        except ApiError as denial:
            if denial.status == 403 and isinstance(error, NoSuchJob):
                raise error from None  # The "job" of job/NAME was tried as a namespace.
            raise
        except UserError:
            if isinstance(error, ApiError | NotAnId) or "." in job_id:
                raise error from None
            raise
    work = target.works[0]
    if cluster.parse_id(job_id).namespace != work.metadata.namespace:  # It began with a kind.
        job_id = work.id if work.kind == "Pod" else f"{work.kind.lower()}/{work.metadata.name}"
    if work.kind != "Job" and ENDED not in work.metadata.annotations:
        return await stories.why(api, job_id)
    published = Published(api, cluster.scheduler_namespace)
    reports = Reports(await published.read_jobs(), published.rules)
    if target.is_group:
        return _sweep_story(target, reports)
    if work.task or work.kind != "Job":
        job_id = f"{work.metadata.namespace}/{work.kind.lower()}/{work.metadata.name}"
    return _work_story(work, reports, await stories.why(api, job_id))


def _work_story(work: WorkloadWithPods, reports: Reports, of_pods: JobStory) -> JobStory:
    variables = work.main_container.get("env", ())
    folders = (each.get("value") for each in variables if each["name"] == CHECKPOINT_DIR)
    story: JobStory = {
        **cast(JobStory, reports.of_work(work)),
        "now": time.time(),
        "runs": runs_of(work),
        "decisions": of_pods["decisions"],
        "outlook": of_pods.get("outlook"),
        "periods": of_pods.get("periods", []),
        "checkpoint_dir": next(folders, None),
    }
    if "devices" in of_pods:
        story["devices"] = of_pods["devices"]
    if story["ended_at"] is None:
        story["deadline"] = story["deadline"] or of_pods.get("deadline")
    # If some of its pods wait, those are what its user is asking about.
    pods_say_more = of_pods["state"] in ("running", "waiting") and not trouble_of(work)
    if story["state"] == "running" and pods_say_more:
        story["state"] = of_pods["state"]
        story["reason"] = of_pods["reason"]
    return story


def _sweep_story(target: Target, reports: Reports) -> JobStory:
    tasks = [reports.of_work(work) for work in target.works]
    pairs = list(zip(target.works, tasks, strict=True))
    by_state = {state: [work for work, task in pairs if task["state"] == state] for state in STATES}
    at_once = None
    with contextlib.suppress(NotSchedulable):
        first = task_of(target.works[0].metadata.keys)
        at_once = first.at_once if first else None
    return {
        **cast(JobStory, sum_up(target.id, tasks)),
        "now": time.time(),
        "runs": [],
        "decisions": [],
        "outlook": None,
        "at_once": at_once,
        "task_numbers": {state: str(numbers_of(each)) for state, each in by_state.items() if each},
        "tasks_started": str(numbers_of([work for work, task in pairs if task["attempts"]])),
    }
