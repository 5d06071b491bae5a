"""These are the defaults of slurm.conf that bear on scheduling. The export changes none of them."""

QUEUE_DEPTH = 100
"""default_queue_depth: how far down the queue the main scheduler looks."""
BACKFILL_INTERVAL = 30
"""bf_interval: the seconds between the backfill scheduler's passes."""
BACKFILL_DEPTH = 500
"""bf_max_job_test: how many jobs such a pass tries."""
BACKFILL_WINDOW = 86400
"""bf_window: a job that cannot start within this time has no nodes kept for it."""
BACKFILL_RESOLUTION = 60
"""bf_resolution: the times for which nodes are kept are rounded down to this."""
PRIORITY_PERIOD = 300
"""PriorityCalcPeriod: the seconds between calculations of the waiting jobs' priorities."""
MAX_AGE = 7 * 86400
"""PriorityMaxAge: the wait at which a job's age counts in full."""
REORDER_COUNT = 1
"""reorder_count: a search for victims is repeated one time more than this."""
KILL_WAIT = 30
"""KillWait: how long a job is given to end, once it has reached its time limit."""
PREEMPTION_PAUSE = KILL_WAIT + 10
"""KillWait and MessageTimeout: for this long after a job has preempted, it preempts no more."""
REQUEUE_DELAY = 120 + 1
"""requeue_delay, or cred_expire in older releases, and a second: a requeued job waits this long."""
