"""A Ray cluster of several nodes, on loopback.

Run as a program, it starts the nodes, prints their addresses and waits to be killed.
"""

import json
import os
import secrets
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import services


@contextmanager
def ray_cluster(folder):
    """Gives the environment of a client, with the dashboard's address in RAY_API_SERVER_ADDRESS."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # else Ray asks metadata addresses
        Path(home, "ray").mkdir()
        quiet = {"HOME": home, "RAY_TMPDIR": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        quiet |= {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        command = [sys.executable, "-m", "tests.support.clusters", folder]
        process = services.start(
            command, folder / "cluster.log", env=os.environ | quiet, cwd=services.TOOLS.parent
        )
        try:
            services.wait_for(
                lambda: process.poll() is not None or (folder / "ready").read_text(), 180
            )
            assert process.poll() is None, (folder / "cluster.log").read_text()
            yield quiet | json.loads((folder / "ready").read_text()), process
        finally:
            services.kill_tree(process)


def main(folder):
    from ray.cluster_utils import Cluster

    cluster, port, small = Cluster(), services.free_port(), {"object_store_memory": 200 << 20}
    for node in range(3):
        # Each node has its own working and temporary folder. It is in the short home folder, since
        # Ray makes sockets there, whose paths may have only about 100 characters.
        (own := Path(os.environ["HOME"], f"node{node}")).mkdir()
        os.chdir(own)
        os.environ["TMPDIR"] = str(own)
        head = {"include_dashboard": True, "dashboard_port": port} if node == 0 else {}
        cluster.add_node(
            num_cpus=int(node > 0),
            include_log_monitor=True,
            temp_dir=f"{os.environ['HOME']}/{node}",
            dashboard_agent_listen_port=services.free_port(),
            **head,
            **small,
        )
    addresses = {
        "RAY_ADDRESS": cluster.address,
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
    }
    Path(folder, "ready").write_text(json.dumps(addresses))
    time.sleep(3600)


if __name__ == "__main__":
    main(sys.argv[1])
