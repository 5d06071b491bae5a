"""This package reads what other systems know: histories of jobs, fleets, and how busy GPUs are.

Imports point down this list:

    history      tells a file's format, and reads CSV and Kubernetes
    slurm        reads sacct, sinfo and scontrol
    telemetry    reads dcgm-exporter, directly or through Prometheus
    nvml         reads this machine's GPUs
    cuda         asks which of them a process sees
    records      what every reader of a history or a fleet returns
    files        text, tables and documents
"""
