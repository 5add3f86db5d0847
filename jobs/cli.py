"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import os
import signal
import sys
import time
from typing import Annotated, Literal

import typer

from clickrank.pipeline.errors import Failure, Interrupted, UserError

FIRST_RANK_HEAD_START_SECONDS = 5
OBJECTS_BETWEEN_COLLECTIONS = 50_000

app = typer.Typer(
    help="Click-through-rate ranking: raw logs to a trained, evaluated and served model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")
]
Formats = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="How the log is written: data.encoding=cp1252."),
]
Log = Annotated[str, typer.Argument(metavar="LOG", help="A file, glob, folder, table or URI.")]
BundlePath = Annotated[str, typer.Argument(metavar="BUNDLE", help="A folder, URI or pointer.")]
Restart = Annotated[bool, typer.Option("--restart", help="Discard the output's checkpoints.")]


@app.command()
def demo(
    overrides: Overrides = None,
    output: Annotated[str, typer.Option(help="Where to write.")] = "runs/demo",
) -> None:
    """Run the whole pipeline on a synthetic log."""
    from clickrank.jobs import demo

    demo.main(output, overrides or [])


@app.command()
def init(
    log: Log,
    label: Annotated[str, typer.Option(help="The click column; with no header, its number.")],
    overrides: Formats = None,
    to: Annotated[str, typer.Option(help="The config to write.")] = "run.yaml",
    force: Annotated[bool, typer.Option("--force", help="Overwrite it.")] = False,
) -> None:
    """Draft a config from a sample of a log."""
    from clickrank.jobs import init

    init.main(log, label, to, overrides or [], force)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A config, a run's output, prepared data or a log.")],
    overrides: Overrides = None,
    label: Annotated[str | None, typer.Option(help="The click column, for a log.")] = None,
) -> None:
    """Profile a log or prepared data, feature by feature."""
    from clickrank.jobs import inspect

    inspect.main(path, label, overrides or [])


@app.command()
def run(config: ConfigPath, overrides: Overrides = None, restart: Restart = False) -> None:
    """Preprocess, train and evaluate. A rerun continues."""
    from clickrank.jobs import train

    train.main(config, overrides or [], restart)


@app.command()
def preprocess(config: ConfigPath, overrides: Overrides = None) -> None:
    """Hash the logs into Parquet, then fit the id map."""
    from clickrank.jobs import preprocess

    preprocess.main(config, overrides or [])


app.command("train", help="The same as run: it prepares whatever is not yet prepared.")(run)


@app.command()
def evaluate(config: ConfigPath, overrides: Overrides = None) -> None:
    """Score the best checkpoint on the validation and test rows."""
    from clickrank.jobs import evaluate

    evaluate.main(config, overrides or [])


@app.command()
def plan(
    config: ConfigPath,
    overrides: Overrides = None,
    nodes: Annotated[int, typer.Option(min=1, max=1024)] = 1,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=72)] = 8,
    gpu_memory: Annotated[float, typer.Option(min=1, help="GB a GPU. An H100 has 80.")] = 80,
    host_memory: Annotated[float, typer.Option(min=1, help="GB a node.")] = 1000,
    ids: Annotated[
        list[str] | None, typer.Option(metavar="TABLE=ROWS", help="Assume this size for a table.")
    ] = None,
) -> None:
    """Show how the tables would be sharded on a GPU cluster. Needs no GPU."""
    from clickrank.jobs import plan

    plan.main(config, overrides or [], nodes, gpus_per_node, gpu_memory, host_memory, ids or [])


@app.command()
def export(
    config: ConfigPath,
    to: Annotated[str, typer.Option(metavar="BUNDLE", help="A folder or URI.")],
    overrides: Overrides = None,
    tables: Annotated[Literal["fp32", "fp16", "int8"], typer.Option()] = "fp32",
) -> None:
    """Write the best model as a bundle that scores raw rows."""
    from clickrank.jobs import export

    export.main(config, overrides or [], to, tables)


@app.command()
def predict(
    bundle: BundlePath,
    log: Log,
    to: Annotated[str, typer.Option(help="A .parquet or .csv file.")],
    overrides: Formats = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Copy it over.")] = None,
    max_bad_rows: Annotated[int, typer.Option(min=0, help="Leave this many unscored.")] = 0,
    force: Annotated[bool, typer.Option("--force", help="Overwrite a file of other rows.")] = False,
    where: Annotated[bool, typer.Option("--where", help="Keep only data.where's rows.")] = False,
) -> None:
    """Score a log, in order, into the column `probability`, and one for each of several labels."""
    from clickrank.jobs import predict

    predict.main(bundle, log, to, keep or [], max_bad_rows, overrides or [], force, where)


@app.command()
def serve(
    bundle: BundlePath,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    max_rows: Annotated[int, typer.Option(min=1, help="In a request.")] = 10_000,
    max_body_mb: Annotated[float, typer.Option(min=0.001)] = 16,
    poll: Annotated[float, typer.Option(min=0.05, help="Seconds between looks at BUNDLE.")] = 2,
    threads: Annotated[int | None, typer.Option(min=1, help="For one request's head.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=0, help="Processes that score. By default, one for each core.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Requests that may wait for a worker.")] = 128,
    max_connections: Annotated[int, typer.Option(min=1)] = 1000,
    timeout: Annotated[
        float, typer.Option(min=0.1, help="Seconds for a client to send or to read.")
    ] = 30,
    max_state_mb: Annotated[
        float, typer.Option(min=0.001, help="For events, without --state.")
    ] = 512,
    state: Annotated[
        str | None,
        typer.Option(
            metavar="URL", envvar="CLICKRANK_STATE", help="Keep events in this Valkey server."
        ),
    ] = None,
) -> None:
    """Serve /predict, /rank and /events over HTTP, following changes to the bundle."""
    from clickrank.jobs import serve
    from clickrank.pipeline.serving.admission import Limits

    limits = Limits(max_rows, int(max_body_mb * 1e6), queue, max_connections, timeout)
    serve.main(bundle, host, port, limits, poll, threads, workers, state, max_state_mb * 1e6)


@app.command()
def explain(
    bundle: BundlePath,
    log: Log,
    overrides: Formats = None,
    top: Annotated[int, typer.Option(min=1, help="Weights and pairs to show.")] = 15,
    rows: Annotated[int, typer.Option(min=1, help="To sample from the log.")] = 20_000,
    label: Annotated[str | None, typer.Option(help="Explain this label alone.")] = None,
) -> None:
    """Show each feature's importance, and the largest weights, on a labelled log."""
    from clickrank.jobs import explain

    explain.main(bundle, log, top, rows, overrides or [], label)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(help="Outputs or configs; the first is the base.")],
    metric: Annotated[
        str | None,
        typer.Option(
            help="Decides the verdict. The default is a ranking metric if requests are known."
        ),
    ] = None,
    split: Annotated[Literal["valid", "test"] | None, typer.Option()] = None,
    level: Annotated[float, typer.Option(min=0.5, max=0.9999)] = 0.95,
) -> None:
    """Say whether runs differ by more than chance, overall and by slice."""
    from clickrank.jobs import compare

    compare.main(runs, metric, split, level)


@app.command()
def sweep(config: ConfigPath, overrides: Overrides = None) -> None:
    """Try models and settings on Ray Tune. By default, all the models."""
    from clickrank.jobs import sweep

    sweep.main(config, overrides or [])


@app.command()
def daily(
    config: ConfigPath,
    overrides: Overrides = None,
    accept: Annotated[
        list[str] | None, typer.Option(metavar="DAY", help="Take this day whatever the checks say.")
    ] = None,
    retrain: Annotated[
        list[str] | None, typer.Option(metavar="DAY", help="Train again on this corrected day.")
    ] = None,
    accept_settings: Annotated[
        bool, typer.Option("--accept-settings", help="Publish an edited config without the gate.")
    ] = False,
) -> None:
    """Check, train on and publish each new partition. Exits with 3 if the live model is stale."""
    from clickrank.jobs import daily

    daily.main(config, overrides or [], accept or [], retrain or [], accept_settings)


@app.command()
def status(
    config: ConfigPath,
    overrides: Overrides = None,
    last: Annotated[int, typer.Option(min=0, help="Verdicts to show.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a monitor.")] = False,
) -> None:
    """Show the daily loop's live model and verdicts. Exits with 3 if that model is stale."""
    from clickrank.jobs import status

    status.main(config, overrides or [], last, as_json)


@app.command()
def rollback(config: ConfigPath, overrides: Overrides = None) -> None:
    """Move `current` back one release, weights and all."""
    from clickrank.jobs import rollback

    rollback.main(config, overrides or [])


@app.command()
def keys() -> None:
    """List every config key, with its default and meaning."""
    from clickrank.pipeline.config.reference import reference

    print(reference(), end="")


def _dispatch() -> None:
    try:
        app(prog_name="clickrank")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "torchrec", "fbgemm_gpu", "ray"):
            raise
        message = f"This command needs {error.name}. Install for training, as the README says."
        raise UserError(message) from None
    except OSError as error:
        if "fbgemm_gpu" not in str(error):
            raise
        raise UserError(
            f"FBGEMM cannot be loaded: {error.__cause__ or error}. Its CUDA build needs the NVIDIA "
            "driver's libraries on LD_LIBRARY_PATH. With no GPU, install the cpu extra instead."
        ) from None


def main() -> None:
    # Imports make many objects and little garbage, so looking through them only slows the start.
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    if os.getpid() == 1:  # a container's first process gets only the signals that it handles
        signal.signal(signal.SIGTERM, lambda *_: os._exit(Interrupted.exit_status))
    try:
        _dispatch()
    except Failure as error:
        if int(os.getenv("LOCAL_RANK", "0")):
            # All of torchrun's ranks meet most errors. It ends the rest once the first has spoken.
            time.sleep(FIRST_RANK_HEAD_START_SECONDS)
        print(f"clickrank: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(error.exit_status)  # a normal exit would wait on collectives that cannot finish
