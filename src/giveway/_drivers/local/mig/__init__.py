"""This package changes the MIG layouts of the machine's GPUs, as the engine's rule says."""
