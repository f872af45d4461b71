"""`--cache-to` and `cache_from=` through TensorFlow's real gs:// client."""

import pytest

from materialize import MaterializeWarning, build, for_each
from materialize.building.request import make_request
from materialize.maintenance.sharing import share
from materialize.storage.packs import PACK_BYTES
from tests.bucket.inside.check_client import QUIET, moved
from tests.bucket.server import Fault
from tests.support.cohort import crops_of, samples, table

INPUT_BYTES = 3 * 8 * 20_000


def source(ids):
    return for_each(table(ids, width=20_000), crops_of, id="id")


def warm(ids, path, url):
    cache = build(source(ids), None, path, cache_from=url, **QUIET)
    return cache, share(make_request(source(ids), None, path), url)[1]


def test_new_runners_fetch_and_send_only_what_changed(bucket, url, tmp_path, calls):
    warm("abcdefghij", tmp_path / "1" / "cache", url)
    calls.taken()
    cache, sent = warm("abcdeXghij", tmp_path / "2" / "cache", url)
    assert calls.taken() == "X"
    assert INPUT_BYTES < sent < 1.2 * INPUT_BYTES

    bucket.take_requests()
    two = build(source("Xb"), None, cache_from=url, **QUIET)
    assert calls.taken() == ""
    # Packs come whole.
    assert 2 * INPUT_BYTES < moved(bucket.take_requests(), "read") < INPUT_BYTES * 1.2 + PACK_BYTES
    assert samples(two) == samples(cache.select([15, 16, 17, 3, 4, 5]))


def test_a_bucket_that_refuses_gives_one_warning(bucket, url, tmp_path, calls):
    warm("ab", tmp_path / "ci", url)
    calls.taken()
    bucket.configure(Fault("list", 403, times=1000))
    with pytest.warns(MaterializeWarning, match="Cannot fetch from") as caught:
        build(source("ab"), None, cache_from=url, **QUIET)
    assert (len(caught), calls.taken()) == (1, "ab")
