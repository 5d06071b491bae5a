"""The ledger records every run, decision and GPU-second, in SQLite or PostgreSQL."""
