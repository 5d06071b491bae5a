"""What the client, the server and a job's supervisor agree on. Standard library only."""
