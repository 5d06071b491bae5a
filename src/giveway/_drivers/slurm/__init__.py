"""This driver follows a Slurm cluster, which schedules its own jobs.

The engine is told of the running jobs alone, with no time limits and no calendar. So it starts
and preempts nothing, and decides only on idleness. Imports point down this list:

- `server` starts and stops everything.
- `poller` asks Slurm, `runs` keeps the ledger, `telemetry` reads Prometheus, `reclaimer` warns and
  stops idle jobs, and `publisher` tells the commands. Only `reclaimer` changes anything in Slurm.
  `forecast` tells the dashboard what Slurm expects.
- `driver` keeps the engine in line with each poll.
- `poll` reads jobs and nodes, `rights` checks what this user may do, and `state` is what is stored.
- `translate` turns Slurm's nodes and jobs into the model's.
"""
