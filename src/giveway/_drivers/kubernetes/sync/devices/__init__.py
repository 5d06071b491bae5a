"""This package follows ResourceClaims, and says which pod asks for or holds which devices."""
