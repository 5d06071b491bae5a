"""A file of the wrong kind is told what it is, and what to give instead."""

from pathlib import Path

import pytest

from giveway._protocol.errors import UserError
from giveway._sources.history.fleets import read_fleet
from giveway.whatif._inputs import read_history

SLURM = Path(__file__).with_name("slurm")
DUMP = "# To edit this file\nCluster - 'lab':Fairshare=1\nAccount - 'a':GrpTRES=gres/gpu=8\n"


@pytest.mark.parametrize(
    ("read", "text", "said"),
    [
        (read_history, DUMP, "'sacctmgr dump'. Give it to 'giveway quotas'"),
        (read_history, (SLURM / "assoc.txt").read_text(), "Give it to 'giveway quotas'"),
        (read_history, (SLURM / "scontrol.txt").read_text(), "Give it as --nodes"),
        (read_history, (SLURM / "sinfo.txt").read_text(), "Give it as --nodes"),
        (read_history, "JobId=7 JobName=a\n   AllocTRES=gres/gpu=1", "scontrol show job"),
        (read_history, "  JOBID PARTITION ST NODELIST(REASON)\n  7 gpu R g1", "from squeue"),
        (read_history, "teams:\n  a: {limit: 4}", "Give it as --policy"),
        (read_history, 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} 0', "giveway audit"),
        (read_history, "<!DOCTYPE html>\n<title>Sign in</title>", "a web page"),
        (read_history, "NAME   READY   STATUS\na   1/1   Running", "-o json"),
        (read_history, "1|a|COMPLETED|\n2|a|COMPLETED|gres/gpu=1", "header is missing"),
        (read_fleet, (SLURM / "sacct.txt").read_text(), "a history of jobs"),
        (read_fleet, "NAME   STATUS   ROLES\ng1   Ready   worker", "-o json"),
        (read_fleet, "GPU 0: NVIDIA H100 (UUID: GPU-1)", "--nodes 1x8"),
        (read_fleet, "\n", "it is empty. Give --nodes"),
    ],
    ids=range(15),
)
def test_a_file_of_the_wrong_kind(file, read, text, said):
    with pytest.raises(UserError, match=said):
        read(file(text))
