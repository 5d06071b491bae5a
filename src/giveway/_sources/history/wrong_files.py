"""This module recognises the files that people give in place of a history or a list of nodes."""

import re

from giveway._sources.files.text_file import TextFile
from giveway._sources.slurm.allocations import SACCT_COMMAND

SACCTMGR_COMMAND = (
    "sacctmgr -P show assoc format=Account,ParentName,User,Partition,Share,"
    "GrpTRES,GrpTRESMins,GrpJobs,MaxTRES,MaxJobs,MaxWall,QOS; sacctmgr -P show qos"
)
_MAX_SEARCHED = 50_000
_FOR_JOBS = f"Export past jobs with: {SACCT_COMMAND}"

# Each pattern is tried at the start of every line, and the first that matches says what a file is.
_KINDS = {
    r"(Cluster|Parent|Account) - \S": "a file of 'sacctmgr dump'. Give it to 'giveway quotas'.",
    r"ReservationName=": "a list of Slurm's reservations. Give it to 'giveway quotas'.",
    r"(?i:AutoDetect=|Name=gpu )": "a gres.conf. Export the nodes with: scontrol show nodes",
    r"JobId=[0-9]": f"from 'scontrol show job', which forgets jobs that have ended. {_FOR_JOBS}",
    r"(?i: *(NodeName|ClusterName|SlurmctldHost)=)|.{0,200}\bNODELIST\b(?!\().{0,200}\bGRES\b"
    r"|PARTITION\W+AVAIL|NODELIST\W": "a list of Slurm's nodes. Give it as --nodes.",
    r" *JOBID\W.{0,200}NODELIST\(REASON\)": f"from squeue, which has no past jobs. {_FOR_JOBS}",
    r"Cluster(/\w+)* Utilization|Top [0-9]+ Users|.{0,200}\bRawShares\b": (
        f"from sreport or sshare, which list totals and not jobs. {_FOR_JOBS}"
    ),
    r".{0,500}\b(GrpTRES|MaxTRES)": "from sacctmgr. Give it to 'giveway quotas'.",
    r"(teams|tiers|preemption|default_tier):": "a policy. Give it as --policy.",
    r"(# HELP )?DCGM_FI_": "from dcgm-exporter. Give it to 'giveway audit'.",
    r"(NAMESPACE +)?NAME +(READY|STATUS|COMPLETIONS) |Name: +\S+\s+(Roles|Namespace):": (
        "from kubectl, but not as JSON or YAML. Save it with: "
        "kubectl get nodes,pods,jobs -A -o json"
    ),
    r"\| NVIDIA-SMI |GPU 0: ": "from nvidia-smi. For one machine with 8 GPUs, give --nodes 1x8.",
    r"-\[ RECORD 1 \]|\*+ 1\. row \*": "a table with a line for each cell. Export it as CSV.",
    r"(?i:\s?<(!doctype|html|\?xml|table))": "a web page or XML. Save the data itself, as CSV.",
    r"%PDF-": "a PDF. Save the data itself, as CSV.",
    r"version https://git-lfs": "a pointer of Git LFS. Fetch the file with: git lfs pull",
    r"(sacct|sacctmgr|scontrol|sinfo): (error|fatal)": "an error from Slurm, and not its data.",
}


def fail_if_known_kind(file: TextFile) -> None:
    """Say what a file is and what to do, if that can be told. Call it once reading has failed."""
    start = file.head[:_MAX_SEARCHED]
    for pattern, description in _KINDS.items():
        if re.search(f"(?m)^(?:{pattern})", start):
            file.fail(f"this is {description}")
