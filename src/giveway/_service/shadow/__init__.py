"""This package has what shadow mode shares between Kubernetes and Slurm.

A driver says which verdicts hold at present. `recorder` asks it again and again, and writes to the
ledger for how long each has held. `report` totals those spans, and `wording` puts them in words.
"""
