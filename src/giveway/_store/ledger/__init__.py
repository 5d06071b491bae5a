"""The ledger: every run and decision, and what they came to. In SQLite or PostgreSQL."""
