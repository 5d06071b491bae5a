"""Writing a policy from another scheduler's quotas, or from a history."""
