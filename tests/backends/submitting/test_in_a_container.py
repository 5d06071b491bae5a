"""A job of `run` is preempted in a real container: it hears its notice, reports, and comes back."""

import json
import sys
from pathlib import Path

import pytest

from tests.backends.submitting.researcher import Researcher
from tests.drivers.kubernetes.harness import real_node
from tests.drivers.kubernetes.test_real_kubelet import completes_with_no_failure, preempt
from tests.support import eventually, free_port

# With a grace of an hour, only its report can end the wait. It has no handler for SIGTERM.
SCRIPT = """
echo "attempt $GIVEWAY_ATTEMPT has $1 and $TEXT" >> /work/log
test "$GIVEWAY_ATTEMPT" = 2 && exit
until test -s "$GIVEWAY_NOTICE_FILE"; do sleep 0.1; done
echo saved >> /work/log
cd /etc/giveway
wget -qO- --header "Authorization: Bearer $(cat token)" --post-data {} $(cat report-to)/v1/saved
exec sleep 1000
"""


@pytest.mark.usefixtures("programs")
@pytest.mark.slow
def test_a_job_gets_its_words_and_its_notice_and_reports_its_save(tmp_path):
    real_node.need()

    real_node.run_privately(__name__, tmp_path)

    texts = "$(GIVEWAY_GPUS) $$ and $$(GIVEWAY_GPUS)"
    lines = (tmp_path / "work/log").read_text().splitlines()
    assert lines == [f"attempt 1 has {texts}", "saved", f"attempt 2 has {texts}"]


def story(cluster, work):
    template = work / "pod.json"
    spec = {
        "hostNetwork": True,
        "containers": [{"volumeMounts": [{"name": "work", "mountPath": "/work"}]}],
        "volumes": [{"name": "work", "hostPath": {"path": str(work)}}],
    }
    template.write_text(json.dumps({"spec": spec}))
    name = Researcher(cluster).run(
        *("--image", real_node.IMAGE, "--pod-template", template, "--checkpoint", "on-notice"),
        *("--env", "TEXT=$$(GIVEWAY_GPUS)", "--", "sh", "-c", SCRIPT, "sh", "$(GIVEWAY_GPUS) $$"),
    )
    eventually((work / "log").exists, "the job to start")

    preempt(cluster, "urgent")

    completes_with_no_failure(cluster, name)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "work").mkdir()
    with real_node.cluster_of_one_node(folder, gpus=1) as cluster:
        cluster.set_policy(preemption={"grace": "1h"})
        cluster.serve(f"--reports={real_node.ADDRESS}:{free_port()}")
        story(cluster, folder / "work")
