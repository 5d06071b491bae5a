"""This package holds what every live driver shares: the loop, the ledger's writer and reports."""
