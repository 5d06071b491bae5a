"""These modules record what pods hold, and how busy they keep it."""
