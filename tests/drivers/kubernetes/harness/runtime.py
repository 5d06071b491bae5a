"""This module runs pods' commands as processes, and serves their logs as a kubelet does."""

import contextlib
import http.server
import os
import re
import signal
import ssl
import subprocess
import threading
import time
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

from tests.drivers.kubernetes.harness.client import Refused, path_of


def _now():
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%f}000Z"


class _Container:
    """This is the process of a pod's first container, with what it has printed."""

    def __init__(self, runtime, pod):
        self._api = runtime.cluster.api
        self._meta = meta = pod["metadata"]
        self._path = path_of("pods", meta["namespace"], meta["name"])
        self._spec = spec = pod["spec"]["containers"][0]
        self.lines = []
        self.has_ended = False
        self.process = None
        self._is_told_to_stop = False
        variables = {}

        def expand(text):
            def found(match):
                return variables.get(match[1], match[0]) if match[1] else "$"

            return re.sub(r"\$\$|\$\((\w+)\)", found, text)

        for each in spec.get("env", ()):
            field = each.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
            match = re.fullmatch(r"metadata\.(\w+)(?:\['(.*)'\])?", field)
            value = meta.get(match[1], {}) if match else expand(each.get("value", ""))
            variables[each["name"]] = value.get(match[2], "") if match and match[2] else value
        command = [expand(word) for word in spec.get("command", []) + spec.get("args", [])]
        self._start_error = None
        try:
            self.process = subprocess.Popen(
                command,
                env=runtime.environment | variables,
                cwd=runtime.cluster.folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except FileNotFoundError:
            self._start_error = f'exec: "{command[0]}": executable file not found in $PATH'
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def stop(self):
        if self.process and not self._is_told_to_stop:
            self._is_told_to_stop = True
            self.process.terminate()

    def kill(self):
        if self.process:
            self.process.kill()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self.lines.append((_now(), line))

    def _run(self):
        ending = {"exitCode": 128, "reason": "StartError", "message": self._start_error}
        if self.process:
            self._report("Running", {"running": {}})
            reader = threading.Thread(target=self._read)
            reader.start()
            code = self.process.wait()
            with contextlib.suppress(
                ProcessLookupError
            ):  # A container ends with its first process.
                os.killpg(self.process.pid, signal.SIGKILL)
            reader.join()
            ending = {"exitCode": 128 - code if code < 0 else code}
        self.has_ended = True
        ending["finishedAt"] = _now()
        self._report("Failed" if ending["exitCode"] else "Succeeded", {"terminated": ending})

    def _report(self, phase, state):
        is_ready = phase == "Running"
        container = {"name": self._spec["name"], "ready": is_ready, "restartCount": 0}
        container |= {"image": self._spec["image"], "imageID": "", "state": state}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [container],
        }
        with contextlib.suppress(Refused):
            body = {"metadata": {"uid": self._meta["uid"]}, "status": status}
            self._api.patch(f"{self._path}/status", body, True)


class _Logs(http.server.BaseHTTPRequestHandler):
    """This answers the API server's requests for /containerLogs/NAMESPACE/POD/CONTAINER."""

    def do_GET(self):
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        container = self.server.containers.get(tuple(url.path.split("/")[2:4]))
        self.send_response(200 if container else 400)
        self.end_headers()
        sent = 0
        with contextlib.suppress(OSError):
            while container:
                is_last = container.has_ended or query.get("follow") != "true"
                for stamp, line in container.lines[sent:]:
                    sent += 1
                    if stamp[:19] >= query.get("sinceTime", "")[:19]:
                        prefix = f"{stamp} " if query.get("timestamps") == "true" else ""
                        self.wfile.write(prefix.encode() + line)
                if is_last:
                    return
                time.sleep(0.02)

    def log_message(self, *_):
        pass


class Runtime(contextlib.AbstractContextManager):
    """Within this, a pod that has a command really runs it, in the cluster's folder.

    It serves the logs of the nodes that the cluster has so far. Volumes are not mounted.
    """

    def __init__(self, cluster, **environment):
        self.cluster = cluster
        self.environment = os.environ | environment
        self._by_uid = {}
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Logs)
        self._server.containers = {}
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        cluster.plane.certificate.configure_cert(tls)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        status = {
            "addresses": [{"type": "Hostname", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
        }
        for name in cluster.kubelets.capacity:
            cluster.api.patch(f"{path_of('nodes', name=name)}/status", {"status": status})
        cluster.kubelets.runtime = self

    def __exit__(self, *_):
        self.cluster.kubelets.runtime = None
        for container in list(self._by_uid.values()):
            container.kill()
            container.thread.join()
        self._server.shutdown()
        self._server.server_close()

    def tend(self, pod):
        """Start or stop a bound pod's process. Return False if the pod is none of its concern."""
        meta = pod["metadata"]
        container = self._by_uid.get(meta["uid"])
        is_deleted = "deletionTimestamp" in meta
        if container is None:
            is_new = pod["status"]["phase"] == "Pending" and not is_deleted
            if not (is_new and pod["spec"]["containers"][0].get("command")):
                return False
            container = self._by_uid[meta["uid"]] = _Container(self, pod)
            self._server.containers[meta["namespace"], meta["name"]] = container
        if is_deleted:
            container.stop()
        return pod["status"]["phase"] in ("Pending", "Running")
