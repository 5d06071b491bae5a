"""A Job's state holds in the moments in which its controller lags behind its pods."""

import json

import pytest

from giveway._backends.kubernetes.reports import Reports
from giveway._backends.kubernetes.workloads import MemberPod, WorkloadWithPods


def ended_pod(exit_code, *, is_kept=False):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "u"}
    state = {"terminated": {"exitCode": exit_code}}
    pod = {
        "metadata": {"name": "p", "ownerReferences": [owner | {"controller": not is_kept}]},
        "spec": {"nodeName": "n0", "schedulerName": "giveway", "containers": [{"name": "main"}]},
        "status": {
            "phase": "Failed" if exit_code else "Succeeded",
            "containerStatuses": [{"name": "main", "state": state}],
        },
    }
    return MemberPod(json.dumps(pod).encode())


@pytest.mark.parametrize(
    ("spec", "pods", "state", "saying"),
    [
        ({}, [ended_pod(0)], "running", "about to end"),
        ({}, [ended_pod(3)], "running", "about to end"),
        ({"backoffLimit": 1}, [ended_pod(3)], "waiting", "to try again"),
        ({"backoffLimit": 1}, [ended_pod(3), ended_pod(3)], "running", "about to end"),
        ({"completions": 2}, [ended_pod(0)], "waiting", "to make its pods"),
        ({}, [ended_pod(0, is_kept=True)], "waiting", "to make its pods"),
        ({}, [ended_pod(3, is_kept=True)], "waiting", "to make its pods"),
    ],
)
def test_a_job_whose_pods_have_decided_its_end_does_not_wait_again(spec, pods, state, saying):
    template = {"spec": {"containers": [{"name": "main"}]}}
    job = {"metadata": {"name": "j"}, "spec": {"backoffLimit": 0, "template": template} | spec}

    report = Reports().of_work(WorkloadWithPods("Job", "", job, pods))

    assert (report["state"], report["node_names"]) == (state, ["n0"] * (state == "running"))
    assert saying in report["reason"]["text"]
