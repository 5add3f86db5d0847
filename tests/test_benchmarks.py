"""How the benchmarks start the commands that they time."""

from benchmarks.measure import run


def test_a_timed_command_gets_the_local_store_and_never_asks_for_cloud_credentials(monkeypatch):
    """Without the endpoint, which is known only once the server runs, a command would call AWS."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint := "http://127.0.0.1:1")
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    shown = run("printenv", "AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED").output
    assert shown.split() == [endpoint, "true"]
