from argparse import ArgumentParser, Namespace
from urllib.parse import urlsplit

from giveway._cli.options.backend import add_cluster, cluster_of, names_a_cluster
from giveway._cli.printing.output import remark
from giveway._protocol.client import ask
from giveway._protocol.home import find_home


def add_arguments(parser: ArgumentParser) -> None:
    add_cluster(parser)


def main(arguments: Namespace) -> int:
    if not names_a_cluster(arguments):
        print(ask(find_home(), "dashboard")["link"])
        return 0
    from giveway._backends import kubernetes

    target, namespace = cluster_of(arguments)
    found = kubernetes.dashboard(target, namespace)
    url, leader = urlsplit(found["address"]), found["leader"].rpartition("_")[0]
    if url.hostname == "127.0.0.1":
        forward = f"kubectl port-forward --namespace {namespace} pod/{leader} {url.port}"
        remark(f"if the scheduler is in a pod, first run: {forward}")
    print(f"{found['address']}/?token={found['token']}")
    return 0
