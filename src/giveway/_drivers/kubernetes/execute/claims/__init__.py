"""This package writes to ResourceClaims what has been decided, and takes it back if need be."""
