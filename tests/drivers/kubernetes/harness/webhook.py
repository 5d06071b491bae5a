"""This is a real admission webhook, which refuses the binds and evictions that a test names."""

import base64
import json
import ssl

from tests.drivers.kubernetes.harness.client import Refused
from tests.drivers.kubernetes.harness.proxy import Handler, Server
from tests.support import eventually


class Webhook(Server):
    """This webhook asks `refuses(pod name, "binding" or "eviction", dry run)` for its answer."""

    def __init__(self, cluster):
        super().__init__(_ReviewHandler)
        self._cluster = cluster
        self.refuses = lambda name, what, dry_run: True
        self.asked = []
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        cluster.plane.certificate.configure_cert(tls)
        self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        super().__enter__()
        cluster = self._cluster
        resources = ["pods/binding", "pods/eviction"]
        hook = {
            "name": "test.giveway.dev",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "rules": [
                {
                    "apiGroups": [""],
                    "apiVersions": ["v1"],
                    "operations": ["*"],
                    "resources": resources,
                }
            ],
            "namespaceSelector": {
                "matchLabels": {"kubernetes.io/metadata.name": cluster.namespace()}
            },
            "clientConfig": {
                "url": f"https://127.0.0.1:{self.server_port}",
                "caBundle": base64.b64encode(cluster.plane.authority.cert_pem.bytes()).decode(),
            },
        }
        body = {"metadata": {"name": "test"}, "webhooks": [hook]}
        cluster.create("validatingwebhookconfigurations", body, team=None)
        eventually(self._is_called)
        self.asked.clear()
        return self

    def _is_called(self):
        path = f"/api/v1/namespaces/{self._cluster.namespace()}/pods/none/binding"
        try:
            self._cluster.api.call(
                "POST", path, {"metadata": {"name": "none"}, "target": {"name": "n"}}
            )
        except Refused:
            return self.asked


class _ReviewHandler(Handler):
    """This answers one AdmissionReview."""

    def do_POST(self):
        review = json.loads(self.body())
        request = review.pop("request")
        question = (request["name"], request["subResource"], request["dryRun"])
        self.server.asked.append(question)
        allowed = not self.server.refuses(*question)
        review["response"] = {
            "uid": request["uid"],
            "allowed": allowed,
            "status": {"message": "not today"},
        }
        self.answer(200, json.dumps(review).encode())
