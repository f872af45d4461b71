"""The entry point, with its list of commands, and `demo`."""

import importlib.util
from typing import Any

import click

from materialize import __version__
from materialize.cli import describe, history, maintenance, preview, warm
from materialize.cli.terminal import reported
from materialize.errors import MaterializeError
from materialize.quiet import quiet_tensorflow


@click.command(short_help="Run the main job on a real image.")
@click.option("--path", metavar="PATH", help="The cache's folder [default: named after its key].")
@click.option("-n", type=int, default=6000, show_default=True, help="Crops to store.")
@click.option(
    "--epochs", type=click.IntRange(1), default=5, show_default=True, help="Epochs to train."
)
@click.option("--workers", type=int, help="Processes [default: all cores].")
def demo(path: str | None, n: int, epochs: int, workers: int | None) -> None:
    """Freeze random crops of a histology slide, then train a small Keras model from the cache.

    It prints the speed of the generator and of the cache. A second run generates nothing.
    """
    if importlib.util.find_spec("skimage") is None:
        raise MaterializeError(
            "The demo needs scikit-image, for its slide. Run `pip install scikit-image`, or "
            "install tf-materialize with its [demo] extra."
        )
    from materialize.demo.run import run_demo

    run_demo(path, n, epochs, workers, click.echo)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        quiet_tensorflow()
        with reported():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        warm.warm,
        warm.key,
        describe.info,
        describe.verify,
        preview.preview,
        history.log,
        history.tag,
        history.compact,
        maintenance.ls,
        maintenance.prune,
        maintenance.convert,
        maintenance.copy,
        maintenance.merge,
        demo,
    ],
)
@click.version_option(__version__, message="materialize %(version)s")
def main() -> None:
    """Freeze a slow Python generator on disk, and look after the caches that result.

    \b
    Exit status:
      0    done
      1    failed
      2    wrong usage
      3    warm --check found a cache missing, short, stale or damaged
      4    warm was stopped by --time-limit or SIGTERM; run it again to go on
      130  interrupted by Ctrl-C
    """
