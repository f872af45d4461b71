"""The readers that benchmarks.loaders compares, and how each one's files are written.

Each reader is an endless iterator of shuffled batches of (images, labels). Every peer but FFCV,
which has its own, decodes JPEG with the library that we use.
"""

import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import simplejpeg

from materialize import Cache, load

BATCH = 64
QUALITY = 90


class Images(NamedTuple):
    """How the peers hold an image: as its pixels, or as a JPEG file."""

    shape: tuple[int, ...]
    are_jpeg: bool = False

    @classmethod
    def of(cls, folder: Path) -> "Images":
        return cls(*json.loads((folder / "images.json").read_text()))

    def note_in(self, folder: Path) -> None:
        (folder / "images.json").write_text(json.dumps(self))

    def encoded(self, image: Any) -> bytes:
        if self.are_jpeg:
            return simplejpeg.encode_jpeg(image, QUALITY, colorsubsampling="420")
        return image.tobytes()

    def decoded(self, data: Any) -> Any:
        if self.are_jpeg:
            return simplejpeg.decode_jpeg(data)
        return np.frombuffer(data, np.uint8).reshape(self.shape)

    def of_record(self, record: bytes) -> tuple[Any, Any]:
        return self.decoded(memoryview(record)[8:]), np.frombuffer(record, np.int64, 1)[0]

    def of_pair(self, pair: Any) -> tuple[Any, int]:
        return self.decoded(pair[0]), int(pair[1])


def write_arrays(samples: Cache, images: Images, folder: Path) -> None:
    np.save(folder / "images.npy", samples.column(0))
    np.save(folder / "labels.npy", samples.column(1))


def write_records(samples: Cache, images: Images, folder: Path) -> None:
    from array_record.python.array_record_module import ArrayRecordWriter

    # ArrayRecord's guide gives these for random access and for speed. It still checks hashes.
    writer = ArrayRecordWriter(str(folder / "all"), "group_size:1,uncompressed")
    for image, label in samples:
        writer.write(label.tobytes() + images.encoded(image))
    writer.close()


def write_litdata(samples: Cache, images: Images, folder: Path, size: int = 64 << 20) -> None:
    from litdata.streaming import Cache as Chunks

    chunks = Chunks(str(folder), chunk_bytes=size)
    for index, (image, label) in enumerate(samples):
        chunks[index] = images.encoded(image), int(label)
    chunks.done()
    chunks.merge()


def write_mosaic(samples: Cache, images: Images, folder: Path, size: int = 64 << 20) -> None:
    from streaming import MDSWriter

    columns = {"image": "bytes", "label": "int"}
    with MDSWriter(out=str(folder), columns=columns, size_limit=size) as writer:
        for image, label in samples:
            writer.write({"image": images.encoded(image), "label": int(label)})


def write_tars(samples: Cache, images: Images, folder: Path, size: int = 16 << 20) -> None:
    import webdataset

    # One member for each sample, and no header for its time, make the least to parse.
    options = {"maxsize": size, "verbose": 0, "encoder": False, "mtime": 0}
    with webdataset.ShardWriter(str(folder / "%05d.tar"), **options) as writer:
        for image, label in samples:
            writer.write({"__key__": str(label), "bin": label.tobytes() + images.encoded(image)})


def write_ffcv(samples: Cache, images: Images, folder: Path) -> None:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    image = RGBImageField("jpg" if images.are_jpeg else "raw", jpeg_quality=QUALITY)
    fields = {"image": image, "label": IntField()}
    DatasetWriter(str(folder / "all.beton"), fields, num_workers=1).from_indexed_dataset(samples)


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _workers(count: int) -> dict[str, Any]:
    forked = {"multiprocessing_context": "fork", "persistent_workers": True}
    return {"num_workers": count, **(forked if count else {})}


def our_loader(folder: Path, threads: int, name: str = "cache") -> Iterator[Any]:
    options = {"shuffle": True, "epochs": None, "to": "torch", "threads": threads}
    return iter(load(folder / name).loader(BATCH, **options))


def cache_in_data_loader(folder: Path, workers: int) -> Iterator[Any]:
    from torch.utils.data import DataLoader

    return _endless(DataLoader(load(folder / "cache"), BATCH, shuffle=True, **_workers(workers)))


def memmap(folder: Path) -> Iterator[Any]:
    import torch

    arrays = [np.load(folder / f"arrays/{name}.npy", "r") for name in ("images", "labels")]
    arrays, rng = list(map(np.asarray, arrays)), np.random.default_rng(0)
    while True:
        for indices in rng.permutation(len(arrays[0])).reshape(-1, BATCH):
            yield [torch.from_numpy(array[indices]) for array in arrays]


def array_record_in_grain(folder: Path, workers: int, threads: int = 0) -> Iterator[Any]:
    import grain
    from absl import flags

    # Grain's workers read its flags.
    flags.FLAGS.mark_as_parsed()
    options = {"max_parallelism": "0", "index_storage_option": "in_memory"}
    source = grain.sources.ArrayRecordDataSource(str(folder / "records/all"), options)
    samples = grain.MapDataset.source(source).map(Images.of(folder).of_record)
    reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    batches = samples.shuffle(seed=0).repeat().batch(BATCH).to_iter_dataset(reading)
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=workers)))


def litdata_epoch(place: str, images: Images, workers: int, **options: Any) -> Iterable[Any]:
    import litdata

    # Left to itself, it decodes a large array many times over in a shuffled epoch.
    is_large = math.prod(images.shape) >= 64 << 10
    options.update(shuffle=True, batch_decode=0 if is_large else "auto")
    dataset = litdata.StreamingDataset(place, transform=images.of_pair, **options)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH, **_workers(workers))


def litdata_loader(folder: Path, workers: int) -> Iterator[Any]:
    return _endless(litdata_epoch(str(folder / "litdata"), Images.of(folder), workers))


def mosaic_epoch(images: Images, workers: int, **options: Any) -> Iterable[Any]:
    from streaming import StreamingDataset
    from torch.utils.data import DataLoader

    class Decoded(StreamingDataset):
        def __getitem__(self, at: int) -> tuple[Any, int]:
            sample = super().__getitem__(at)
            return images.decoded(sample["image"]), sample["label"]

    dataset = Decoded(shuffle=True, batch_size=BATCH, **options)
    return DataLoader(dataset, BATCH, **_workers(workers))


def mosaic_loader(folder: Path, workers: int) -> Iterator[Any]:
    return _endless(mosaic_epoch(Images.of(folder), workers, local=str(folder / "mosaic")))


def _of_member(images: Images, member: dict[str, Any]) -> tuple[Any, Any]:
    return images.of_record(member["bin"])


def webdataset_epoch(urls: list[str], images: Images, workers: int) -> Iterable[Any]:
    import webdataset

    members = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(1000)
    batches = members.map(functools.partial(_of_member, images)).batched(BATCH)
    return webdataset.WebLoader(batches, batch_size=None, **_workers(workers))


def webdataset_loader(folder: Path, workers: int) -> Iterator[Any]:
    urls = sorted(map(str, (folder / "tars").iterdir()))
    return _endless(webdataset_epoch(urls, Images.of(folder), workers))


def ffcv_loader(folder: Path, threads: int) -> Iterator[Any]:
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import Squeeze, ToTensor

    pipelines = {
        "image": [SimpleRGBImageDecoder(), ToTensor()],
        "label": [IntDecoder(), ToTensor(), Squeeze()],
    }
    options = {"order": OrderOption.RANDOM, "os_cache": True, "pipelines": pipelines}
    return _endless(Loader(str(folder / "ffcv/all.beton"), BATCH, num_workers=threads, **options))
