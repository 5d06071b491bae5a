"""This package is about a job's command: its placeholders, its scripts, and how it exits."""
