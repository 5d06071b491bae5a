"""Giveway, a priority-aware GPU scheduler. Only `giveway.checkpoint` is for import."""

__version__ = "0.1.0"
