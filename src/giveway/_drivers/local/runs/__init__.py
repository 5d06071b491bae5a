"""This package starts jobs' runs under their supervisors, and follows them to their end."""
