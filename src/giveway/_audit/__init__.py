"""This package finds wasted GPUs in a cluster or on a machine, without changing anything.

An audit has three steps:

1. `gather` builds a `Fleet`, with one of the `readers`.
2. `report` collects the `findings` in that fleet, and prices them. `past_report` does so for
   the past runs of a Slurm cluster.
3. `wording` sums the report up, for the terminal and the page.
"""
