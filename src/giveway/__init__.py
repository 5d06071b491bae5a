"""Giveway is a priority-aware GPU scheduler.

Programs may import `giveway.checkpoint`, `giveway.jobs` and `giveway.whatif`.
"""

__version__ = "0.2.0"
