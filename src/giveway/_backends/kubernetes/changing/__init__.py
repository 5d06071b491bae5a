"""These modules change jobs that exist, and run again those that have ended."""
