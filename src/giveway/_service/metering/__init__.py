"""This package meters the use of GPUs, writes it to the ledger, and totals it in reports."""
