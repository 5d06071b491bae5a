"""This module runs a real Prometheus, and a stand-in for dcgm-exporter."""

import base64
import contextlib
import json
import shutil
import ssl
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import trustme

from tests.support import eventually, free_port, lacking

UTIL = "DCGM_FI_DEV_GPU_UTIL"
ENGINE = "DCGM_FI_PROF_GR_ENGINE_ACTIVE"
MEMORY = "DCGM_FI_DEV_FB_USED"
PASSWORD = "p@ss word"
_ITS_HASH = "$2b$04$nzhX7eRQGCvkufqEBA2ocu5lwz3nnByZDdBgA4SpDtsD9EpmovsjG"


def series(name, node, gpu, pod=None, /, **more):
    """Return a series' name with dcgm-exporter's labels. `pod` is NAMESPACE/NAME."""
    labels = {"gpu": gpu, "UUID": f"GPU-{node}-{gpu}", "Hostname": node, "modelName": "NVIDIA H100"}
    if pod:
        labels["namespace"], labels["pod"] = pod.split("/", 1)
    quoted = (f"{k}={json.dumps(str(v), ensure_ascii=False)}" for k, v in (labels | more).items())
    return f"{name}{{{','.join(quoted)}}}"


def program(name):
    return shutil.which(name) or lacking(f"{name}, of Prometheus")


class Server(ThreadingHTTPServer):
    """A Server answers each request with the status and the body that `answer` returns for it."""

    def __init__(self, answer):
        class Handler(BaseHTTPRequestHandler):
            """A Handler answers one request, and logs nothing."""

            def do_GET(self):
                status, body = answer(self)
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4")
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Exporter(Server):
    """An Exporter serves the series that a test puts in `values`."""

    def __init__(self):
        self.values = {}
        super().__init__(
            lambda _: (200, "".join(f"{s} {v}\n" for s, v in list(self.values.items())).encode())
        )


class Prometheus(contextlib.AbstractContextManager):
    """This Prometheus relabels as the GPU Operator's does: a job's pod is in `exported_pod`."""

    def __init__(self, folder, *flags, scrapes=(), every="250ms", history=None, is_private=False):
        folder.mkdir(exist_ok=True)
        own = {"namespace": "gpu-operator", "pod": "nvidia-dcgm-exporter-x"}
        job = {"job_name": "dcgm", "static_configs": [{"targets": list(scrapes), "labels": own}]}
        config = {"global": {"scrape_interval": every}, "scrape_configs": [job]}
        (folder / "config.yml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self._tls = None
        self._headers = {}
        self.flags = [f"--prometheus={self.url}"]
        if history:
            _backfill(folder, history)
        if is_private:
            flags = (*flags, self._make_private(folder, address))
        with (folder / "log").open("w") as log:
            words = ["--config.file=config.yml", "--storage.tsdb.path=data", *flags]
            words += [f"--web.listen-address={address}", "--storage.tsdb.retention.time=90d"]
            self.process = subprocess.Popen([program("prometheus"), *words], cwd=folder, stderr=log)

        def is_ready():
            assert self.process.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(OSError):
                return self.get("/-/ready")

        eventually(is_ready, "Prometheus")

    def _make_private(self, folder, address):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            folder / "own.pem"
        )
        tls = {"cert_file": "own.pem", "key_file": "own.pem"}
        web = {"tls_server_config": tls, "basic_auth_users": {"reader": _ITS_HASH}}
        (folder / "web.yml").write_text(json.dumps(web))
        self.url = f"https://{address}"
        self._tls = ssl.create_default_context(cafile=folder / "ca.pem")
        self._headers = {
            "Authorization": f"Basic {base64.b64encode(f'reader:{PASSWORD}'.encode()).decode()}"
        }
        self.flags = [
            f"--prometheus=https://reader:{quote(PASSWORD)}@{address}",
            f"--prometheus-ca={folder / 'ca.pem'}",
        ]
        return "--web.config.file=web.yml"

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def get(self, path, body=None):
        request = urllib.request.Request(self.url + path, body, self._headers)
        with urllib.request.urlopen(request, context=self._tls) as answer:
            return answer.read()

    def query(self, text):
        return json.loads(self.get(f"/api/v1/query?query={quote(text)}"))["data"]["result"]


def _backfill(folder, history):
    """`history` has, for each series, its times and values."""
    with (folder / "history").open("w") as file:
        for name, samples in sorted(history.items()):
            file.writelines(f"{name} {value} {at}\n" for at, value in samples)
        file.write("# EOF\n")
    words = [
        "tsdb",
        "create-blocks-from",
        "--max-block-duration=2000h",
        "openmetrics",
        "history",
        "data",
    ]
    subprocess.run([program("promtool"), *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    (folder / "history").unlink()
