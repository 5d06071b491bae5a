"""This module holds a stand-in for Slack's incoming webhook."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.support import eventually


class WebhookSink(HTTPServer):
    """A WebhookSink keeps the lines that are posted to it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/hush"
        self.lines = []
        self.refusals = 0
        """How many of the next posts it refuses."""
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def hears(self, text):
        found = eventually(
            lambda: [each for each in self.lines if text in each], f"a post of {text}"
        )
        return found[0]


class _Handler(BaseHTTPRequestHandler):
    """A _Handler takes one post, which must have Slack's shape."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.headers["Content-Type"], list(body)) == ("application/json", ["text"])
        if self.server.refusals > 0:
            self.server.refusals -= 1
            self.send_response(429)
        else:
            self.server.lines += body["text"].splitlines()
            self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass
