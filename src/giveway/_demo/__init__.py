"""`giveway demo`: a real server and real processes, on virtual GPUs."""
