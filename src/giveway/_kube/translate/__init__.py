"""These modules translate pods and nodes into Giveway's model."""
