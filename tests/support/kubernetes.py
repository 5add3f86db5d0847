"""The manifests as kustomize builds them, and a real API server with no nodes."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache

import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.services import TOOLS, free_port, kill_tree, program, start, wait_for

FOLDER = TOOLS.parent / "k8s"
OVERLAYS = sorted(
    path.parent.name for path in FOLDER.glob("*/kustomization.yaml") if path.parent.name != "base"
)


@cache
def manifests(overlay):
    built = subprocess.run(
        [program("kustomize"), "build", FOLDER / overlay], capture_output=True, check=True
    )
    return {document["kind"]: document for document in yaml.safe_load_all(built.stdout)}


def pods_in(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from pods_in(inner)


def container_of(overlay):
    (pod,) = pods_in(manifests(overlay))
    return pod["containers"][0]


@contextmanager
def api_server(folder):
    """Gives a function that runs kubectl."""
    client, peer, port, token = free_port(), free_port(), free_port(), secrets.token_hex(8)
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    (folder / "key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd = [
        program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-peer-urls=http://127.0.0.1:{peer}",
    ]
    etcd += [f"--{use}-client-urls=http://127.0.0.1:{client}" for use in ("listen", "advertise")]
    server = [
        program("kube-apiserver"),
        f"--etcd-servers=http://127.0.0.1:{client}",
        f"--secure-port={port}",
    ]
    server += [
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
    ]
    server += [
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens'}",
        "--service-account-issuer=tests",
    ]
    server += [f"--service-account-{use}-file={folder / 'key'}" for use in ("key", "signing-key")]
    server += ["--disable-admission-plugins=ServiceAccount"]
    kubectl = [program("kubectl"), f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    kubectl += [
        "--insecure-skip-tls-verify",
        "--kubeconfig=/dev/null",
        f"--cache-dir={folder / 'cache'}",
    ]

    def run(*arguments, document=None):
        given = document and yaml.safe_dump(document)
        return subprocess.run(
            [*kubectl, *map(str, arguments)], input=given, capture_output=True, text=True
        )

    with ExitStack() as exits:
        for command in (etcd, server):
            exits.callback(kill_tree, start(command, folder / "log"))
        wait_for(lambda: run("get", "--raw=/readyz").returncode == 0, 120, 0.5)
        yield run
