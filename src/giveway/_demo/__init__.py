"""This package is `giveway demo`, which runs a real server and real processes on virtual GPUs."""
