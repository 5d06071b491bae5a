"""This is a proxy to the tests' API server, through which faults are injected."""

import contextlib
import http.client
import http.server
import json
import threading


class Server(http.server.ThreadingHTTPServer):
    """This HTTP server listens on loopback, in a thread of its own."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in mid-request."""


class Handler(http.server.BaseHTTPRequestHandler):
    """This is the base of the request handlers of the proxy and the webhook."""

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def answer(self, status, content, **headers):
        self.send_response(status)
        for name, value in {"Content_Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


class Proxy(Server):
    """`fault(method, path)` returns None, a status to answer with, "hang up" or "lose the answer".

    `on_event(event)` returns the event to pass on, or None to drop it.
    """

    def __init__(self, plane):
        super().__init__(_Relay)
        self.plane = plane
        self.requests = []
        self.fault = lambda method, path: None
        self.on_event = lambda event: event
        address = f"http://127.0.0.1:{self.server_port}"
        self.kubeconfig = plane.write_kubeconfig(
            "proxy", {"token": plane.token_of()}, server=address
        )

    def writes(self, containing=""):
        return [
            (m, p) for m, p in self.requests if m != "GET" and containing in p and "lease" not in p
        ]


class _Relay(Handler):
    """This passes one request on to the API server, unless a fault is set for it."""

    def relay(self):
        proxy = self.server
        body = self.body()
        proxy.requests.append((self.command, self.path))
        fault = proxy.fault(self.command, self.path)
        if fault == "hang up":
            return
        if isinstance(fault, int):
            message = "it cannot use resource" if fault == 403 else "injected"
            self.answer(fault, json.dumps({"message": message}).encode(), Retry_After="0")
            return
        relayed = ("Authorization", "Content-Type", "Accept")
        headers = {name: value for name, value in self.headers.items() if name in relayed}
        with contextlib.closing(proxy.plane.api.connect()) as upstream:
            upstream.request(self.command, self.path, body or None, headers)
            response = upstream.getresponse()
            if "watch=1" in self.path and response.status == 200:
                self.stream(response)
            elif not fault:
                self.answer(response.status, response.read())

    def stream(self, response):
        self.send_response(200)
        self.end_headers()
        for line in response:
            if event := self.server.on_event(json.loads(line)):
                self.wfile.write(json.dumps(event).encode() + b"\n")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay
