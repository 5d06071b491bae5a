"""What is kept: the job store of one machine, and the ledger."""
