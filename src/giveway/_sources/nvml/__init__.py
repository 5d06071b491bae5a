"""This package reads this machine's GPUs through NVML, and partitions them.

A faulty driver can hang or crash any call. So `probe` makes the calls in a child process, which
`reader` starts, asks, and kills if it does not answer. `cutter` is such a child for `partitioning`.
"""
