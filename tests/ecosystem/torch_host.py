"""One of two Keras processes: `python -m tests.ecosystem.torch_host CACHE STORE RANK`."""

import json
import sys

import keras
import torch.distributed

from materialize import UsageError, load
from tests.consumers.models import tally


def visits(dataset):
    """How often two epochs of `fit` saw each sample on any host, or why it refused."""
    model = tally(64)
    try:
        model.fit(dataset, epochs=2, verbose=0, shuffle=False)
    except UsageError as error:
        return str(error)
    return model.get_weights()[0].ravel().round(3).tolist()


def main(path, store, rank):
    cache, host = load(path), (int(rank), 2)

    def train(**options):
        defaults = {"batch_size": 8, "drop_remainder": True}
        return cache.dataset(shuffle=True, fields=(1, 1), **{**defaults, **options})

    early = train()
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=host[0])
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    datasets = {
        "split by Keras": train(),
        "split twice": train(batch_size=4, shard=host),
        "own seeds": train(shuffle_seed=host[0]),
        "made before the hosts joined": early,
        "loader": cache.loader(4, shuffle=True, fields=(1, 1)),
    }
    results = {name: visits(dataset) for name, dataset in datasets.items()}
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    results["split by shard"] = visits(train(batch_size=4, shard=host))
    print(json.dumps(results), flush=True)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
