"""The client connects to an API server, and keeps a cache of its objects."""
