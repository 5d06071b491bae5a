"""This package builds the dashboard's views over time, from the ledger and a forecast.

`use` is held beside busy, `teams` is the tree of teams, and `timeline` is who has the GPUs, with
`lanes` for a fleet so small that each GPU gets a row. `frame` divides a span into steps for them
all. `views` reads the engine, and hands the work to other threads.
"""
