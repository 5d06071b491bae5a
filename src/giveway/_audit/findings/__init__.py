"""These modules find waste in a Fleet, among its running jobs and its pending jobs."""
