"""Giveway, a priority-aware GPU scheduler. Its modules are private; use the command."""

__version__ = "0.1.0"
