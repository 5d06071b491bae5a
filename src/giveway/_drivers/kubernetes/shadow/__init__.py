"""Shadow mode works out what Giveway would do with any scheduler's GPU pods, and does none of it.

`judge` compares the engine's decisions with what really happens. `status` words that for `status`
and `why`, and `listed_jobs` for the dashboard. `runs` records the pods that really run, and
`server` runs them all.
"""
