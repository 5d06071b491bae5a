"""This is a blocking client for the tests' API server. It shares no code with the product."""

import http.client
import json
import ssl
import threading

_GROUPS = {
    "apps/v1": "deployments replicasets statefulsets",
    "batch/v1": "jobs",
    "policy/v1": "poddisruptionbudgets",
    "storage.k8s.io/v1": "storageclasses csinodes csidrivers csistoragecapacities",
    "coordination.k8s.io/v1": "leases",
    "scheduling.k8s.io/v1": "priorityclasses",
    "rbac.authorization.k8s.io/v1": "roles rolebindings clusterroles clusterrolebindings",
    "admissionregistration.k8s.io/v1": "validatingwebhookconfigurations",
    "resource.k8s.io/v1": "deviceclasses resourceslices resourceclaims resourceclaimtemplates",
    "apiextensions.k8s.io/v1": "customresourcedefinitions",
}


class Refused(Exception):
    """The API server answered a request with an error."""

    def __init__(self, status, body):
        super().__init__(f"{status}: {body[:600]}")
        self.status = status


def path_of(plural, namespace=None, name=None):
    """A plural of a custom kind comes with its group and version, as in `ray.io/v1/rayclusters`."""
    version, _, plural = plural.rpartition("/")
    version = version or next((v for v, all_ in _GROUPS.items() if plural in all_.split()), None)
    path = f"/apis/{version}" if version else "/api/v1"
    path += f"/namespaces/{namespace}" if namespace else ""
    return f"{path}/{plural}" + (f"/{name}" if name else "")


class Client:
    """A client sends requests to the API server with one account's token."""

    def __init__(self, port, authority, token):
        self.port = port
        self._token = token
        self._tls = ssl.create_default_context(cafile=authority)
        self._local = threading.local()

    def connect(self):
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=self._tls)

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self._token}"}

    def call(self, method, path, body=None, content_type="application/json"):
        for fresh in (not hasattr(self._local, "connection"), True):
            if fresh:
                self._local.connection = self.connect()
            connection = self._local.connection
            try:
                data = None if body is None else json.dumps(body)
                connection.request(
                    method, path, data, self.headers | {"Content-Type": content_type}
                )
                response = connection.getresponse()
                text = response.read().decode()
                break
            except (OSError, http.client.HTTPException):
                connection.close()
                if fresh:
                    raise
        if response.status >= 300:
            raise Refused(response.status, text)
        return json.loads(text) if text.startswith("{") else text

    def get(self, path):
        try:
            return self.call("GET", path)
        except Refused as refusal:
            if refusal.status != 404:
                raise

    def items(self, plural, namespace=None, query=""):
        return self.call("GET", f"{path_of(plural, namespace)}?{query}")["items"]

    def create(self, plural, body, namespace=None):
        return self.call("POST", path_of(plural, namespace), body)

    def patch(self, path, body, strategic=False):
        kind = "strategic-merge-patch" if strategic else "merge-patch"
        return self.call("PATCH", path, body, f"application/{kind}+json")

    def delete(self, path, **options):
        try:
            self.call("DELETE", path, options)
        except Refused as refusal:
            if refusal.status not in (404, 409):
                raise
