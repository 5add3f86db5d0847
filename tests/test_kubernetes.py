"""A real API server judges the manifests. test_cluster runs their commands."""

import copy

import pytest
import yaml

from clickrank.pipeline.config import parse_config
from tests.support.kubernetes import FOLDER, OVERLAYS, api_server, manifests, pods_in
from tests.support.services import wait_for

CREATE = ["create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-n", "strict"]


@pytest.fixture(scope="module")
def kubectl(shared, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as run:
        for crd in shared.glob("k8s-crds/*/*.yaml"):
            run("apply", "--server-side", "-f", crd).check_returncode()
        # `wait` fails at once on a CRD that has no status yet.
        wait_for(lambda: not run("wait", "--for=condition=Established", "crd", "--all").returncode)
        run("create", "namespace", "strict").check_returncode()
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        run("label", "namespace", "strict", *levels).check_returncode()
        yield run


def as_pod(spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_each_manifest_and_its_pods_are_accepted_as_restricted(overlay, kubectl):
    done = kubectl(*CREATE, "-k", FOLDER / overlay)
    assert done.returncode == 0, done.stderr
    pods = list(pods_in(manifests(overlay)))
    assert pods
    for spec in pods:
        done = kubectl(*CREATE, "-f", "-", document=as_pod(spec))
        assert done.returncode == 0, done.stderr


def test_the_server_would_refuse_a_root_pod_or_a_misspelt_field(kubectl):
    job = copy.deepcopy(manifests("rayjob")["RayJob"])
    pod = next(pods_in(job))
    del pod["securityContext"]
    assert "restricted" in kubectl(*CREATE, "-f", "-", document=as_pod(pod)).stderr
    job["spec"]["entrypont"] = ""
    assert "entrypont" in kubectl(*CREATE, "-f", "-", document=job).stderr


def test_the_mounted_config_is_valid_and_no_manifest_holds_a_secret():
    assert parse_config(yaml.safe_load(manifests("daily")["ConfigMap"]["data"]["run.yaml"])).output
    assert not any("Secret" in manifests(overlay) for overlay in OVERLAYS)
