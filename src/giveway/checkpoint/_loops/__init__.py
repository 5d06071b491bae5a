"""This package has the parts that only the helpers for a script's own loop need."""
