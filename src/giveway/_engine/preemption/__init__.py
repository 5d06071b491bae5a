"""The preemption layer searches for the cheapest victims that make room for a job."""
