"""This module writes what sinfo, squeue and sacct print about an invented cluster."""

HOUR = 3600
NOW = 1_790_000_000


def tres(gpus, cpus=1, memory="1G", nodes=1):
    return f"cpu={cpus},mem={memory},node={nodes}" + (f",gres/gpu={gpus}" if gpus else "")


def clock(hours):
    days, rest = divmod(int(hours), 24)
    return f"{days}-{rest:02}:00:00" if days else f"{rest:02}:00:00"


class Site:
    """A Site collects rows of the three tables. Its times are in hours before `now`."""

    def __init__(self, folder, now=NOW):
        self.folder = folder
        self.now = now
        self.tables = {
            "sinfo": [
                "NODELIST|PARTITION|STATECOMPLETE|CPUS(A/I/O/T)|MEMORY|ALLOCMEM|GRES|GRES_USED|REASON"
            ],
            "squeue": [
                "JOBID|JOBID|USER|ACCOUNT|PARTITION|QOS|STATE|PRIORITY|SUBMIT_TIME|ELIGIBLE_TIME|"
                "START_TIME|TIME_LIMIT|NODELIST|TRES_ALLOC|TRES_PER_JOB|TRES_PER_NODE|"
                "TRES_PER_TASK|TASKS|REASON"
            ],
            "sacct": [
                "JobID|JobIDRaw|User|Account|Partition|QOS|State|Submit|Eligible|Start|End|"
                "ElapsedRaw|Timelimit|ReqTRES|AllocTRES|NodeList"
            ],
        }

    def _add(self, table, *cells):
        self.tables[table].append("|".join(map(str, cells)))

    def _at(self, ago):
        return round(self.now - ago * HOUR)

    def node(
        self,
        name,
        used=0,
        cpus=0,
        memory=0,
        state="mixed",
        partition="gpu",
        model="a100",
        reason="none",
    ):
        gres = f"gpu:{model}:4", f"gpu:{model}:{used}(IDX:{f'0-{used - 1}' if used else 'N/A'})"
        cpu_counts = f"{cpus}/{32 - cpus}/0/32"
        self._add("sinfo", name, partition, state, cpu_counts, 256000, memory, *gres, reason)

    def running(self, job, nodes, held, hours=5, user="ada", team="vision", state="RUNNING"):
        start = self._at(hours)
        owner = (job, job, user, team, "gpu", "normal", state)
        self._add(
            "squeue",
            *owner,
            1,
            start,
            start,
            start,
            "1-00:00:00",
            nodes,
            held,
            *["N/A"] * 3,
            1,
            "None",
        )
        self._add(
            "sacct",
            *owner,
            start,
            start,
            start,
            "Unknown",
            self.now - start,
            "1-00:00:00",
            held,
            held,
            nodes,
        )

    def waiting(
        self,
        job,
        asked,
        priority=100,
        reason="Priority",
        starts_in=None,
        limit=24,
        user="bo",
        team="nlp",
    ):
        start = self._at(-starts_in) if starts_in else "N/A"
        owner = (job, str(job).partition("_")[0], user, team, "gpu", "normal", "PENDING")
        self._add(
            "squeue",
            *owner,
            priority,
            self._at(2),
            self._at(2),
            start,
            clock(limit),
            "",
            asked,
            "N/A",
            "N/A",
            "N/A",
            1,
            reason,
        )

    def ran(
        self,
        job,
        state,
        since,
        until,
        gpus=1,
        nodes="gpu01",
        limit=24,
        user="bo",
        team="nlp",
        waited=0,
        qos="normal",
    ):
        start, end, submit = self._at(since), self._at(until), self._at(since + waited)
        owner = (job, job, user, team, "gpu", qos, state)
        self._add(
            "sacct",
            *owner,
            submit,
            submit,
            start,
            end,
            end - start,
            clock(limit),
            tres(gpus),
            tres(gpus),
            nodes,
        )

    def save(self, *names):
        paths = [self.folder / f"{name}.txt" for name in names or self.tables]
        for path in paths:
            path.write_text("".join(f"{row}\n" for row in self.tables[path.stem]))
        return paths
