"""These modules keep work out of the queue until what it waits for has happened."""
