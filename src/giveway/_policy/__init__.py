"""Loading and checking the policy file."""
