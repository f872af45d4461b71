"""The other process of each test: `python -m tests.consumers.processes FUNCTION ARGUMENT...`."""

import json
import sys

import psutil
import tensorflow as tf

from materialize import load
from tests.support.caches import batches, served
from tests.support.helpers import labels

RESUMED = {
    "mapped, seeded": ("mapped", {"batch_size": 4, "shuffle_seed": 1}),
    "mapped, single samples": ("mapped", {}),
    "in memory": ("in_memory", {"batch_size": 4}),
    "ram": ("ram", {"batch_size": 4}),
    "weighted view": ("view", {"batch_size": 4, "weights": range(25)}),
    "padded": ("mapped", {"batch_size": 4, "pad_batches": True}),
}


def listening_hosts():
    sockets = psutil.Process().net_connections()
    return sorted({s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"})


def resumable(cache, name):
    reader, options = RESUMED[name]
    if reader == "ram":
        # An iterator's checkpoint may hold the names of its files.
        url = "ram://resumed"
        for file in cache.path.iterdir():
            tf.io.gfile.copy(str(file), f"{url}/{file.name}", overwrite=True)
        cache, reader = load(url), "mapped"
    if reader == "view":
        cache = cache.select(range(24, -1, -1))
    return served(cache, reader, shuffle=True, epochs=3, **options)


def counted_labels(elements):
    """The labels, less those that weigh nothing."""
    return labels((x, y[weight[0] > 0] if weight else y) for x, y, *weight in elements)


def series(cache, seed):
    dataset = cache.dataset(shuffle=True, shuffle_seed=seed, batch_size=25)
    return batches(dataset) + batches(dataset)


def restarted(path, folder):
    cache, rest = load(path), {}
    for name in RESUMED:
        iterator = iter(resumable(cache, name))
        tf.train.Checkpoint(iterator=iterator).read(f"{folder}/{name}").assert_consumed()
        rest[name] = counted_labels(iterator)
    return {"rest": rest, "seeded": series(cache, 5), "unseeded": series(cache, None)}


def private_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


def memory(*paths):
    """How far private memory grows while an iterator is open, for each way to make one."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def resharded(dataset):
        from tensorflow.python.data.experimental.ops.distribute import _AutoShardDataset

        return _AutoShardDataset(dataset, 2, 0)

    ways = {
        "plain": lambda dataset: dataset,
        "mirrored": strategy.experimental_distribute_dataset,
        "auto-sharded": resharded,
    }
    growth, kept = {}, []
    for path in paths:
        for name, way in ways.items():
            before = private_bytes()
            kept.append(iter(way(load(path).dataset(batch_size=2, shuffle=True))))
            next(kept[-1])
            growth.setdefault(name, []).append(private_bytes() - before)
    return growth


def host(path):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    cache = load(path)
    # Hosts often seed themselves differently, for their own augmentation.
    own_seed = strategy.cluster_resolver.task_id

    def two_epochs(distributed):
        return [
            [strategy.experimental_local_results(y)[0].numpy().tolist() for _, y in distributed]
            for _ in range(2)
        ]

    def plain(**options):
        dataset = cache.dataset(batch_size=6, **options)
        return two_epochs(strategy.experimental_distribute_dataset(dataset))

    def from_function(context):
        return cache.dataset(batch_size=5, shuffle=True, shard=context)

    results = {"listening": listening_hosts(), "in order": plain(), "shuffled": plain(shuffle=True)}
    tf.random.set_seed(own_seed)
    results["own global seeds"] = plain(shuffle=True, drop_remainder=True)
    results["function"] = two_epochs(strategy.distribute_datasets_from_function(from_function))
    # Neither may leave while the other still needs it.
    strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)
    return results


def replicas(path):
    """What 8 replicas see of padded batches, by the recipe of docs/training.md."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 8
    )
    strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(8)])

    def padded(**options):
        return load(path).dataset(pad_batches=True, fields=(1, 1), **options)

    def seen(distributed):
        steps = map(strategy.experimental_local_results, distributed)
        return counted_labels(batch for step in steps for batch in step)

    by_function = strategy.distribute_datasets_from_function(
        lambda context: padded(batch_size=context.get_per_replica_batch_size(64), shard=context)
    )
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input((), dtype="int64"), tf.keras.layers.Identity()])
    return {
        "function": seen(by_function),
        "plain": seen(strategy.experimental_distribute_dataset(padded(batch_size=64))),
        "predict": model.predict(by_function, verbose=0)[:100].tolist(),
    }


def data_service():
    service = tf.data.experimental.service
    dispatchers = [service.DispatchServer() for _ in range(2)]
    addresses = ["127.0.0.1:" + one.target.rpartition(":")[2] for one in dispatchers]
    workers = [
        service.WorkerServer(
            service.WorkerConfig(at, "127.0.0.1:%port%", heartbeat_interval_ms=100)
        )
        for at in (*addresses, addresses[1])
    ]
    print(json.dumps([addresses, listening_hosts()]), flush=True)
    sys.stdin.read()
    return len(workers)


def fit_on_jax(path):
    import jax
    import keras

    from tests.consumers.models import regressor

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    model = regressor()
    dataset = load(path).dataset(batch_size=8, drop_remainder=True, shuffle=True)
    history = model.fit(dataset, epochs=3, verbose=0, shuffle=False).history
    return {
        "backend": keras.backend.backend(),
        "devices": [jax.device_count(), len(model.weights[0].value.devices())],
        "steps": int(model.optimizer.iterations),
        "loss": history["loss"],
    }


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
