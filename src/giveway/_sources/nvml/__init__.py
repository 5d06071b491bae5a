"""This package reads the GPUs of this machine through NVML, in a child process."""
