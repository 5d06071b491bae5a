"""This package answers the requests that clients send to the server's Unix socket."""
