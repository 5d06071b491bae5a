"""This package makes the dashboard's list of jobs, and each job's page.

`routes` answers requests. `catalogue` holds a copy of all jobs, which `paced` renews as often as
the scheduler can afford, and `listing` searches. `story` tells of one job and `preemptions` of
who gave way to whom, both from the ledger's runs as `attempts` groups them. `commands` offers
what to type.
"""
