"""These modules carry decisions out, by binding and evicting pods."""
