"""This module tells the dashboard of jobs in shadow mode, as they really are."""

from giveway._drivers.kubernetes.driver import KubernetesDriver
from giveway._drivers.kubernetes.shadow.judge import Judge, really_waits
from giveway._drivers.kubernetes.status.listed_jobs import KubernetesJobs
from giveway._engine import JobBrief
from giveway._service.job_source import RUNNING, WAITING, JobDetails, ListedJob


class ShadowJobs(KubernetesJobs):
    """A job's reason says what Giveway would have done. No command acts on another's pods."""

    command_flag = None
    is_shadow = True

    def __init__(self, driver: KubernetesDriver, judge: Judge) -> None:
        super().__init__(driver)
        self._judge = judge

    def find(self, job_id: str) -> JobDetails | None:
        details = super().find(job_id)
        desired = self._driver.jobs.known.get(job_id)
        if details and desired and (verdict := self._judge.describe(desired, self._clock.now())):
            details.reason = verdict
            details.standing = None
            details.nodes = sorted({info.pod.spec.node_name for info in desired.pods} - {""})
        return details

    def _listed(self, brief: JobBrief) -> ListedJob:
        job = super()._listed(brief)
        desired = self._driver.jobs.known.get(job.id)
        if desired and desired.pods and not brief.external:
            if really_waits(desired):
                job.state, job.since = WAITING, min(info.created_at for info in desired.pods)
            else:
                job.state = RUNNING
        return job
