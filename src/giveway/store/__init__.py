"""The ledger of jobs, runs and decisions."""
