"""This package keeps what outlasts a server: the jobs' records, their usage and the clock."""
