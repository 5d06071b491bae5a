"""The rules say who may preempt whom, what that costs, and what must be left alone."""
