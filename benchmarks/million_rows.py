"""CPU time and memory to read a long history: python benchmarks/million_rows.py

Each reading has a process of its own, and is set beside the standard library's csv.DictReader.
"""

import random
import subprocess
import sys
import tempfile
from datetime import datetime, timedelta
from pathlib import Path

MEASURE = """
import resource, sys, time
began = time.process_time()
{}
print(time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""
OURS = """
from giveway._policy.schema import Policy
from giveway._drivers.replay.defaults import JobOverrides
from giveway._drivers.replay.scenario import build_scenario
from giveway._drivers.replay.fitting import fit_to_fleet
from giveway.whatif._inputs import fleet_for, read_history
history = read_history(sys.argv[1])
fleet = fleet_for(history, "100x8")
scenario = build_scenario(fit_to_fleet(history, fleet), fleet, Policy(), JobOverrides(), "")
assert len(scenario.jobs) == int(sys.argv[3])
"""
PEER = "import csv; rows = list(csv.DictReader(open(sys.argv[1]), delimiter=sys.argv[2]))"
FORMATS = {
    "CSV": (",", "job,team,user,submit,start,duration,gpus"),
    "sacct": ("|", "JobID|Account|User|Submit|Start|ElapsedRaw|AllocTRES"),
}


def write(path, form, rows):
    mark, header = FORMATS[form]
    draw, at = random.Random(1), datetime(2030, 1, 1)
    with path.open("w") as file:
        print(header, file=file)
        for number in range(rows):
            at += timedelta(seconds=draw.randrange(60))
            user, gpus = draw.randrange(2000), draw.choice([1, 1, 2, 4, 8, 16])
            start = at + timedelta(seconds=draw.randrange(600))
            asked = gpus if form == "CSV" else f"cpu={gpus * 4},gres/gpu={gpus},mem=64G,node=1"
            times = (at.isoformat(), start.isoformat(), draw.randrange(9000))
            print(number, f"t{user % 200}", f"u{user}", *times, asked, sep=mark, file=file)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for form, rows in ((form, rows) for form in FORMATS for rows in (100_000, 1_000_000)):
            write(path := Path(folder, "history"), form, rows)
            times = []
            for name, code in (("giveway", OURS), ("csv.DictReader", PEER)):
                words = [
                    sys.executable,
                    "-c",
                    MEASURE.format(code),
                    path,
                    FORMATS[form][0],
                    str(rows),
                ]
                seconds, mib = subprocess.check_output(words, text=True).split()
                print(f"{form:6}{rows:>10,} rows  {name:15}{float(seconds):6.1f} s {mib:>5} MiB")
                times.append(float(seconds))
            print(f"  {times[0] / times[1]:.1f} times as long")


if __name__ == "__main__":
    main()
