"""These modules read a job's output from the logs of its pods."""
