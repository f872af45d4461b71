"""The `demo` command."""

import importlib.util

import click

from materialize.errors import MaterializeError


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
