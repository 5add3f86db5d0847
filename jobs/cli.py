"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
import time
from typing import Annotated

import typer

from clickrank.pipeline.errors import Failure

FIRST_RANK_HEAD_START_SECONDS = 5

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


def main() -> None:
    try:
        app(prog_name="clickrank")
    except Failure as error:
        if int(os.getenv("LOCAL_RANK", "0")):
            # All of torchrun's ranks meet most errors. It ends the rest once the first has spoken.
            time.sleep(FIRST_RANK_HEAD_START_SECONDS)
        print(f"clickrank: {error}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(error.exit_status)  # a normal exit would wait on collectives that cannot finish
