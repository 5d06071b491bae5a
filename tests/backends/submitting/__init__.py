"""These tests submit jobs to a real control plane, as a user of one namespace."""
