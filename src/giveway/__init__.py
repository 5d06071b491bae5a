"""Giveway, a priority-aware GPU scheduler. For import: `giveway.checkpoint`, `giveway.whatif`."""

__version__ = "0.1.0"
