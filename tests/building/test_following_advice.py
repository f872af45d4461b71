"""Adding an option that our messages advise costs no rebuild, and it then does its job."""

import shutil

import numpy as np
import pytest

from materialize import MaterializeWarning, StaleCacheError, build, for_each, indexed
from tests.support.helpers import Log


class Cohort:
    """Its function never opens the files, as if their reader could not be seen."""

    def __init__(self, folder):
        self.folder, self.log = folder, Log(folder / "calls.log")
        (folder / "slides").mkdir()
        self.rows = [{"id": id, "path": str(folder / "slides" / f"{id}.svs")} for id in "abcd"]
        for id in "abcd":
            (folder / "slides" / f"{id}.svs").write_text(id)

    def made(self, count=3, files=None, **options):
        log = self.log

        def crops(row, rng):
            log.note(row["id"])
            yield rng.random()

        before = len(log.lines())
        source = for_each(self.rows[:count], crops, id="id", files=files)
        build(source, None, self.folder / "cache", workers=1, **options)
        return "".join(log.lines()[before:])


@pytest.fixture
def cohort(tmp_path):
    cohort = Cohort(tmp_path)
    assert cohort.made() == "abc"
    return cohort


@pytest.mark.parametrize(("count", "new"), [(3, ""), (4, "d")])
def test_listing_files(cohort, tmp_path, count, new):
    assert cohort.made(count, files="path") == new
    (tmp_path / "slides" / "b.svs").write_text("scanned again")
    with pytest.raises(StaleCacheError, match="a file of input 'b' changed"):
        cohort.made(count, files="path")
    assert cohort.made(count, files="path", on_stale="rebuild") == "b"


def test_listing_files_where_they_are_absent(cohort, tmp_path):
    shutil.move(tmp_path / "slides", tmp_path / "away")
    assert cohort.made(files="path") == ""
    shutil.move(tmp_path / "away", tmp_path / "slides")
    assert cohort.made(files="path") == ""


@pytest.mark.parametrize("files", [None, "path"])
def test_ignoring_a_column(cohort, tmp_path, files):
    assert cohort.made(files=files, ignore=["path"]) == ""
    shutil.move(tmp_path / "slides", tmp_path / "mount")
    for row in cohort.rows:
        row["path"] = row["path"].replace("slides/", "mount/")
    assert cohort.made(4, files=files, ignore=["path"]) == "d"

    cohort.rows[1]["path"] += ".typo"
    with pytest.warns(MaterializeWarning, match=r"Input 'b' names a file .*b\.svs\.typo"):
        assert cohort.made(4, files=files, ignore=["path"]) == ""


def test_ignoring_a_column_hides_no_other_change(cohort):
    cohort.rows[1]["label"] = 1
    assert cohort.made(ignore=["path"], on_stale="rebuild") == "b"


@pytest.mark.parametrize("has_path", [True, False])
def test_declaring_the_inferred_signature(path, tmp_path, has_path):
    import tensorflow as tf

    log, path = Log(tmp_path / "calls.log"), path if has_path else None
    source = indexed(lambda i: log.note(i) or {"boxes": np.ones((i + 1, 4)), "label": i})
    with pytest.warns(MaterializeWarning, match="signature="):
        signature = build(source, 3, path, workers=1).element_spec
    assert len(build(source, 3, path, workers=1, signature=signature)) == 3
    assert len(log.lines()) == 3
    if has_path:
        narrower = {**signature, "label": tf.TensorSpec((), tf.int32)}
        with pytest.raises(StaleCacheError, match="signature"):
            build(source, 3, path, workers=1, signature=narrower)


def test_the_line_that_makes_more_passes_works(tmp_path):
    class Augmenting:
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return index, np.random.rand()

    dataset = Augmenting()
    with pytest.warns(MaterializeWarning, match=r"ended after 10 samples") as said:
        build(dataset, 30, tmp_path / "once", workers=1)
    assert "indexed(lambda i: dataset[i % len(dataset)])" in str(said[0].message)
    cache = build(indexed(lambda i: dataset[i % len(dataset)]), 30, tmp_path / "thrice", workers=1)
    assert len(set(cache.column(1))) == 30
