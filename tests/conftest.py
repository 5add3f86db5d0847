import gc
import os
import secrets

import pytest
from hypothesis import HealthCheck, settings

from clickrank.jobs.cli import OBJECTS_BETWEEN_COLLECTIONS
from tests.support import services
from tests.support.logs import SHARED, write_log
from tests.support.ranks import RankPool

# Nothing here may ask a cloud's metadata address, or join a Ray that the developer is running.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo"
)
os.environ.pop("RAY_ADDRESS", None)
# Until a store is started its address is a closed port, so that no mistake can reach a real one.
os.environ.update(
    dict.fromkeys(["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"], "http://127.0.0.1:1")
)
os.environ.pop("AWS_ENDPOINT_URL_S3", None)
gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # as the command line does, for the same reason
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores, and OpenMP's threads would mostly wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.getenv("CLICKRANK_NO_SKIPS") and "gpu" not in item.keywords:
        report.outcome, report.longrepr = "failed", f"skipped, which CI forbids: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "data").is_dir():
        pytest.skip(f"needs the real logs in {SHARED}, which are not part of the project")
    return SHARED


@pytest.fixture(scope="session")
def movielens(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("movielens")
    services.run_python(shared / "tools/movielens.py", folder)
    return {
        "data": {name: str(folder / f"{name}.csv") for name in ("train", "valid", "test")}
        | {"label": "liked"},
        "features": {"sparse": ["user", "movie", "year", {"name": "genres", "separator": "|"}]},
    }


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """3,000 synthetic rows with every kind of column."""
    return write_log(tmp_path_factory.mktemp("log") / "log.csv", 3000)


@pytest.fixture(scope="session")
def ranks():
    """Starting ranks takes seconds, so each group of them runs many jobs."""
    pools = {}

    def pool(count):
        if count not in pools or pools[count].closed:
            pools[count] = RankPool(count)
        return pools[count]

    yield pool
    for started in pools.values():
        started.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with services.SeaweedFS(tmp_path_factory.mktemp("s3")) as server:
        os.environ.update(server.environment)
        yield server


@pytest.fixture
def s3(s3_server):
    """A fresh prefix in a bucket."""
    return s3_server.new_prefix()


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    with services.gcs_emulator(tmp_path_factory.mktemp("gcs")) as address:
        os.environ["STORAGE_EMULATOR_HOST"] = address
        yield


@pytest.fixture
def gcs(gcs_server):
    return f"gs://{services.BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture(params=["disk", "s3", "gcs"])
def store(request, tmp_path):
    """An empty folder in each kind of store."""
    if request.param == "disk":
        return str(tmp_path / "store")
    return request.getfixturevalue(request.param)
