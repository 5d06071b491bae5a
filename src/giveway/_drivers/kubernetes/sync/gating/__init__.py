"""These modules keep work out of the queue until other jobs have ended, or its turn has come."""
