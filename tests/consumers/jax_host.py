"""One of several JAX processes: `python -m tests.consumers.jax_host CACHE ADDRESS INDEX COUNT`."""

import json
import sys

import jax
import keras

from materialize import UsageError, load
from tests.consumers.models import scorer, tally
from tests.consumers.processes import listening_hosts


def visits(dataset, samples):
    """How often two epochs of `fit` saw each sample on any host, or why it refused."""
    model = tally(samples)
    if hasattr(dataset, "map"):
        # With a stage of the user's own between ours and Keras.
        dataset = dataset.map(lambda *pair: pair)
    try:
        model.fit(dataset, epochs=2, verbose=0, shuffle=False)
    except UsageError as error:
        return str(error)
    return model.get_weights()[0].ravel().round(3).tolist()


def main(path, address, index, count):
    cache, host = load(path), (int(index), int(count))

    def train(**options):
        defaults = {"batch_size": 8, "drop_remainder": True}
        return cache.dataset(shuffle=True, fields=(1, 1), **{**defaults, **options})

    def scores(**options):
        dataset = cache.select(range(25)).dataset(pad_batches=True, **options)
        return scorer().evaluate(dataset, verbose=0, return_dict=True)

    early = [train(), train()]
    early_part = train(batch_size=4, shard=host)
    jax.distributed.initialize(
        address, host[1], host[0], coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )  # fmt: skip

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    datasets = {
        "split by Keras": train(),
        "made before the hosts joined": early[1],
        "split twice": early_part,
        "short last batch": train(drop_remainder=False),
        "own seeds": train(shuffle_seed=host[0]),
        "loader": cache.loader(8 // host[1], shuffle=True, fields=(1, 1)),
    }
    resumed = cache.loader(8 // host[1], fields=(1, 1), start=3)
    datasets["resumed loader"] = resumed
    results = {name: visits(dataset, len(cache)) for name, dataset in datasets.items()}
    results["scores, split by Keras"] = scores(batch_size=4 * host[1])

    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    # The recipe of docs/training.md.
    part = train(batch_size=8 // host[1], shard=(jax.process_index(), jax.process_count()))
    results["split by shard"] = visits(part, len(cache))
    results["scores, split by shard"] = scores(batch_size=4, shard=host)
    results["early orders"] = [next(iter(one))[0].numpy().tolist() for one in early]
    results["listening"] = listening_hosts()
    print(json.dumps(results), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
