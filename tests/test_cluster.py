"""Separate hosts that share only an object store, started as the Kubernetes manifests do."""

import json
import re
import secrets
import shlex
import shutil
import time
from contextlib import suppress

import psutil
import pytest

from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.index import Checkpoints
from tests.support import services
from tests.support.hosts import network, terminate
from tests.support.kubernetes import container_of, manifests
from tests.support.logs import small
from tests.support.runs import assert_same_tensors, metrics_of, saved

LONG = {"model__name": "tests.support.own_head:Paced", "train__epochs": 100, "train__patience": 0}
LONG |= {"train__checkpoint_every": 30, "train__validate_every": 250, "model__mlp": [8]}
PATIENCE = 420
"""Seconds. These tests start dozens of processes, while other tests run beside them."""


@pytest.fixture(scope="module")
def unbroken(log, ranks, tmp_path_factory):
    ranks(2).train(small(log, output := tmp_path_factory.mktemp("unbroken"), **LONG))
    return output


@pytest.fixture
def config(log, s3):
    """A config with nothing local in it."""
    storage.write(f"{s3}/log.csv", [log.read_bytes()])
    return small(f"{s3}/log.csv", f"{s3}/out", train__workers=2, **LONG)


@pytest.fixture
def logs(tmp_path):
    """The folder for the pods' logs, which are shown if the test fails."""
    yield tmp_path
    for file in sorted(tmp_path.glob("*.log")):
        print(f"== {file.name}\n{file.read_text()[-6000:]}")


def saved_step(config):
    names = Checkpoints(config.output).names()
    return max((int(name[:10]) for name, committed in names.items() if committed), default=0)


def until(condition, pod):
    services.wait_for(lambda: condition() or pod.poll() is not None, PATIENCE, 0.5)
    assert condition(), "the pod has ended"


def kill_a_rank(pod, title):
    for member in reversed(psutil.Process(pod.pid).children(True)):
        with suppress(psutil.Error):
            if title in " ".join(member.cmdline()):
                return member.kill()
    pytest.fail("the job ended before a rank could be killed")


def set_slow(hosts, slow):
    for host in hosts:
        host.file("slow").touch() if slow else host.file("slow").unlink()


class RayCluster:
    """A head and workers as KubeRay starts them, with the manifest's variables and entrypoint."""

    def __init__(self, head, config, logs):
        self._head, self._logs = head, logs
        self._spec = manifests("rayjob")["RayJob"]["spec"]
        self._variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._variables["RAY_DEDUP_LOGS"] = "0"
        # By default Ray's workers yield to every other process, and the other tests starve them.
        self._variables["RAY_worker_niceness"] = "0"
        self._variables["RAY_API_SERVER_ADDRESS"] = f"http://{head.address}:8265"
        head.file("config").mkdir()
        saved(config, head.file("config"))
        group = self._spec["rayClusterSpec"]["headGroupSpec"]
        pod = self._node(head, group, "--head", "--num-cpus=0", "--dashboard-host=0.0.0.0")
        until(lambda: "Ray runtime started" in (logs / "head.log").read_text(), pod)
        self._variables["RAY_ADDRESS"] = f"{head.address}:6379"

    def _node(self, host, group, *options):
        given = {v["name"]: v["value"] for v in group["template"]["spec"]["containers"][0]["env"]}
        command = ["ray", "start", "--block", f"--node-ip-address={host.address}", *options]
        command += [f"--object-store-memory={100 << 20}"]
        return host.start(command, self._logs / f"{host.name}.log", **given, **self._variables)

    def add(self, host):
        """Like a new pod, it has none of an earlier node's logs, which Ray would print again."""
        shutil.rmtree(host.file("ray"), ignore_errors=True)
        (group,) = self._spec["rayClusterSpec"]["workerGroupSpecs"]
        return self._node(host, group, f"--address={self._head.address}:6379", "--num-cpus=1")

    def job(self, *arguments):
        command = ["ray", "job", *arguments]
        return self._head.start(command, self._logs / "job.log", **self._variables)

    def submit(self, name):
        entrypoint = shlex.split(self._spec["entrypoint"].replace("/config/", ""))
        options = [f"--submission-id={name}", "--working-dir=config"]
        return self.job("submit", *options, "--", *entrypoint, "train.device=cpu")

    @property
    def said(self):
        return (self._logs / "job.log").read_text()


@pytest.mark.timeout(1800)
def test_a_ray_job_outlives_every_fault_and_ends_with_the_unbroken_weights(config, unbroken, logs):
    with network("head", "first", "second", "spare") as (head, *hosts):
        set_slow(hosts, True)
        cluster = RayCluster(head, config, logs)
        job = cluster.submit("stopped")

        def trains_on():
            seen = len(cluster.said)
            until(lambda: "2 x cpu" in cluster.said[seen:], job)
            step = saved_step(config)
            until(lambda: saved_step(config) > step, job)

        # The cluster starts with no workers.
        until(lambda: "Waiting for the Ray cluster's first worker" in cluster.said, job)
        first, second = cluster.add(hosts[0]), cluster.add(hosts[1])
        trains_on()

        # A whole node is killed. Another takes its place.
        services.kill_tree(first)
        cluster.add(hosts[2])
        trains_on()

        # A node is drained. It ends by itself, long before its ten minutes are up.
        terminate(second)
        first = cluster.add(hosts[0])
        trains_on()
        assert "The ranks have saved" in cluster.said and second.wait(PATIENCE) is not None

        # A link is cut for a minute. That is about when Ray gives a node up, so it may have to be
        # started again, as Kubernetes would.
        hosts[0].set_link(False)
        time.sleep(60)
        step = saved_step(config)
        hosts[0].set_link(True)
        until(lambda: first.poll() is not None or saved_step(config) > step + 30, job)
        if first.poll() is not None:
            cluster.add(hosts[0])
            trains_on()

        cluster.job("stop", "stopped")
        job.wait(PATIENCE)
        (step,) = re.findall(r"clickrank: Stopped and saved at step (\d+)", cluster.said)
        set_slow(hosts, False)
        assert cluster.submit("continued").wait(PATIENCE) == 0
        assert f"Continuing from step {step}" in cluster.said
    assert metrics_of(config.output)["test"] == metrics_of(unbroken)["test"]
    assert_same_tensors(unbroken, config.output)


ON_AN_EMPTY_CLUSTER = """
import os, time, ray
from clickrank.pipeline import cluster, devices
from clickrank.pipeline.config.train import TrainSettings

with cluster.Cluster() as tasks, cluster.connected():
    print("GPUs", devices.gpu_count(TrainSettings(), wanted=6))
    tasks.start()
    for _ in tasks.map(time.sleep, [[0.5]] * 1000):
        if ray.cluster_resources()["CPU"] == 3:
            break
    print("At most", devices.gpu_count(TrainSettings(), wanted=100))
    threads = tasks.get(tasks.submit(os.getenv, "POLARS_MAX_THREADS"))
    print("CPUs", ray.cluster_resources()["CPU"], "with threads", threads)
"""


def test_an_empty_cluster_grows_for_gpus_and_for_tasks(s3, logs):
    """The autoscaler is Ray's own. Its nodes are processes, whose GPUs exist only in name."""
    from ray.autoscaler._private.fake_multi_node import node_provider

    head_id = node_provider.FAKE_HEAD_NODE_ID
    worker = {"CPU": 1, "GPU": 4, "object_store_memory": 100 << 20}
    provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider"}
    provider |= {"use_node_id_as_ip": True, "head_node_id": head_id, "launch_multiple": True}
    provider |= dict.fromkeys(["disable_node_updaters", "disable_launch_config_check"], True)
    settings = {"cluster_name": "test", "provider": provider, "head_node_type": "ray.head.default"}
    settings |= {"max_workers": 3, "auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    for kind in ("initialization", "setup", "head_setup", "worker_setup", "worker_start_ray"):
        settings[f"{kind}_commands"] = []
    settings["available_node_types"] = {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {"resources": worker, "node_config": {}, "max_workers": 3},
    }
    variables = dict.fromkeys(
        ["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], head_id
    )
    variables |= dict.fromkeys(["RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"], "1")
    variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    variables |= {"RAY_FAKE_CLUSTER": "1", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    start = (
        "ray start --head --num-cpus=0 --include-dashboard=false --autoscaling-config=nodes.json"
    )
    with network("head") as (head,):
        head.file("nodes.json").write_text(json.dumps(settings))
        script = ["sh", "-c", f'{start} && RAY_ADDRESS=auto python -c "$0"', ON_AN_EMPTY_CLUSTER]
        said = finish([head.start(script, logs / "head.log", **variables)], logs)
    assert re.search("GPUs (8|12)", said) and "At most 12" in said
    assert "CPUs 3.0 with threads 1" in said


def start_pod(overlay, host, config, logs, replacements=(), **variables):
    """Runs the command of a manifest's container."""
    saved(config, host.file(""))
    words = "\0".join(container_of(overlay)["command"]).replace("/config/", "")
    for old, new in [*replacements, *((f"$({key})", value) for key, value in variables.items())]:
        words = words.replace(old, new)
    return host.start(words.split("\0"), logs / f"{host.name}.log", **variables)


def finish(pods, logs, status=0):
    assert [pod.wait(PATIENCE) for pod in pods] == [status] * len(pods)
    return "".join(file.read_text() for file in logs.glob("*.log"))


def test_the_indexed_job_ends_when_a_rank_dies_and_its_retry_continues(config, unbroken, logs):
    with network("clickrank-0.clickrank-ranks", "clickrank-1.clickrank-ranks") as hosts:

        def pods():
            return [
                start_pod(
                    "indexed-job",
                    host,
                    config,
                    logs,
                    [("=auto", "=1")],
                    JOB_COMPLETION_INDEX=str(index),
                )
                for index, host in enumerate(hosts)
            ]

        set_slow(hosts, True)
        first = pods()
        until(lambda: saved_step(config), first[1])
        kill_a_rank(first[1], "-m clickrank")
        assert "Another rank has died" in finish(first, logs, status=1)
        set_slow(hosts, False)
        assert "Continuing from step" in finish(pods(), logs)
    assert_same_tensors(unbroken, config.output)


def test_the_train_job_restarts_elastically(config, unbroken, logs):
    with network("node-0", "node-1") as hosts:
        # Kubeflow's variables, and torchrun's own for an elastic meeting place.
        given = {"NNODES": 2, "NPROC_PER_NODE": 1, "MAX_RESTARTS": 2, "RDZV_ID": "job"}
        given |= {"RDZV_BACKEND": "c10d", "RDZV_ENDPOINT": "node-0:29400"}
        set_slow(hosts, True)
        pods = []
        for number, host in enumerate(hosts):
            variables = {f"PET_{k}": str(v) for k, v in (given | {"NODE_RANK": number}).items()}
            pods.append(start_pod("trainjob", host, config, logs, **variables))
        until(lambda: saved_step(config), pods[1])
        kill_a_rank(pods[1], "-m clickrank")
        set_slow(hosts, False)
        assert "Continuing from step" in finish(pods, logs)
    assert_same_tensors(unbroken, config.output)


def test_the_cron_job_obeys_sigterm_and_publishes_and_the_deployment_serves(log, s3, logs):
    storage.write(f"{s3}/logs/day=1/part.csv", [log.read_bytes()])
    storage.write(f"{s3}/logs/day=1/_SUCCESS", [])
    config = small(f"{s3}/logs", f"{s3}/out")
    with network("daily", "serve") as (daily, serve):
        pod = start_pod("daily", daily, config, logs)
        until(lambda: (logs / "daily.log").read_text(), pod)
        terminate(pod)
        assert "published" not in finish([pod], logs, status=143)
        assert "day=1: published" in finish([start_pod("daily", daily, config, logs)], logs)
        pod = start_pod("serve", serve, config, logs, [("s3://my-bucket/runs/ads", f"{s3}/out")])
        until(lambda: "Serving" in (logs / "serve.log").read_text(), pod)
        (ports,) = container_of("serve")["ports"]
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            path = container_of("serve")[probe]["httpGet"]["path"]
            url = f"http://{serve.address}:{ports['containerPort']}{path}"
            ask = ["python", "-c", f"from urllib.request import urlopen; urlopen({url!r})"]
            assert daily.start(ask, logs / "probe.log").wait(PATIENCE) == 0
