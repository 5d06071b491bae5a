"""This package holds the two databases: one machine's job store, and the ledger of usage."""
