"""Any Python loop that gives way, and resumes where it was.

giveway run --checkpoint on-notice -- python train_loop.py 1000
"""

import sys
import time

from giveway.checkpoint import Checkpoints, give_way, has_notice

checkpoints = Checkpoints()
done = total = 0
if last := checkpoints.latest():
    done, total = last.step, int((last.folder / "total").read_text())

for step in range(done, int(sys.argv[1])):
    stop = has_notice()
    if stop or step % 100 == 99:
        with checkpoints.save(step) as folder:
            (folder / "total").write_text(str(total))
    if stop:
        give_way()

    total += step + 1
    print(f"step {step + 1}")
    time.sleep(0.02)

print(f"total {total}")
