"""This program runs a script, and holds it at some steps until its notice comes.

Arguments: those steps, as in 3,9; the script; the script's own. Where there are several ranks,
only rank 1 can see Giveway's notice.
"""

import builtins
import os
import runpy
import sys
import time
from pathlib import Path

holds = [["step", step] for step in sys.argv[1].split(",")]
notice = Path(os.environ.get("GIVEWAY_NOTICE_FILE", "/etc/giveway/notice"))
is_on_slurm = "SLURM_CLUSTER_NAME" in os.environ
if os.environ.get("RANK") == "0" and os.environ["WORLD_SIZE"] != "1" and not is_on_slurm:
    os.environ["GIVEWAY_NOTICE_FILE"] = os.devnull
plain_print = print


def has_notice():
    if is_on_slurm:
        from giveway.checkpoint._discovery import find_client

        return find_client().has_notice()
    return notice.exists() and notice.stat().st_size


def paced_print(*words, **options):
    plain_print(*words, **options)
    if words and str(words[0]).split()[:2] in holds:
        plain_print(f"holding at {words[0].split()[1]}.")
        while not has_notice():
            time.sleep(0.02)
        time.sleep(0.02)  # It looks for notice every 10 ms at most.


builtins.print = paced_print
script = sys.argv[2]
sys.argv[1:] = sys.argv[3:]
sys.path.insert(0, str(Path(script).parent))
runpy.run_path(script, run_name="__main__")
