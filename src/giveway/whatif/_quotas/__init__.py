"""This package writes a policy from another scheduler's quotas, or suggests one from a history.

`reading` recognizes the files, and each scheduler's module adds what it finds to one `Draft`.
"""
