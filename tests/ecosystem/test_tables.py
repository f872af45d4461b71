"""`join` with tables as pandas, Polars and Arrow load them, and `folds` beside scikit-learn's."""

import numpy as np
import pandas as pd
import polars
import pyarrow.csv
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from materialize import UsageError, build, for_each
from tests.support.helpers import plain

LOADERS = {
    "pandas": pd.read_csv,
    "pandas on Arrow": lambda file: pd.read_csv(file, dtype_backend="pyarrow"),
    "Polars": polars.read_csv,
    "Polars with categories": lambda file: polars.read_csv(
        file, schema_overrides={"site": polars.Categorical}
    ),
    "Arrow": lambda file: pyarrow.csv.read_csv(
        file, convert_options=pyarrow.csv.ConvertOptions(auto_dict_encode=True)
    ),
}


def tiles_of(slide):
    yield from ({"place": place} for place in range(2))


@pytest.fixture(params=LOADERS)
def joined(request, tmp_path):
    def join(slides, text):
        (tmp_path / "labels.csv").write_text(text)
        tiles = build(for_each(slides, tiles_of), None, tmp_path / "tiles", workers=1)
        return tiles.join(LOADERS[request.param](tmp_path / "labels.csv"), on="slide")

    return join


@pytest.mark.parametrize("slides", [[12, 7], ["12", "7"]])
def test_spare_rows_and_their_empty_cells_do_no_harm(joined, slides):
    view = joined(slides, "slide,label,site,dose\n7,1,north,0.5\n,2,,\n12,0,south,1.5\n5,3,,\n")
    first = {"place": 0, "label": 0, "site": b"south", "dose": 1.5}
    last = {"place": 1, "label": 1, "site": b"north", "dose": 0.5}
    assert plain([view[0], view[-1]]) == plain([first, last])


def test_an_empty_cell_names_its_column_and_input(joined):
    with pytest.raises(UsageError, match="column 'label', for input 12, is empty"):
        joined([12, 7], "slide,label,site\n7,1,north\n12,,south\n")


def test_ids_that_lost_their_zeros_are_no_match(joined):
    with pytest.raises(UsageError, match=r"'slide' has no row for input '007'.*\[7, 12\].*as text"):
        joined(["007", "012"], "slide,label,site\n007,1,north\n012,0,south\n")


@pytest.mark.parametrize("convert", [lambda table: table, polars.DataFrame.to_arrow])
def test_dtypes_and_lists_are_kept(tmp_path, convert):
    tiles = build(for_each([1, 2], tiles_of), None, tmp_path, workers=1)
    columns = {"slide": [1, 2], "dose": np.float32([0.1, 0.2]), "grade": np.uint8([3, 4])}
    table = polars.DataFrame({**columns, "genes": [[], [5, 6]]})
    view = tiles.join(convert(table), on="slide").with_fields(rank=polars.Series([4, 3, 2, 1]))
    expected = {"dose": np.float32(0.1), "grade": np.uint8(3), "genes": np.zeros(0, int)}
    assert plain(view[0]) == plain({"place": 0, "rank": 4, **expected})


def spread(labels, folds):
    """What scikit-learn makes small: how much the folds' shares of each class differ."""
    counts = np.array([np.bincount(labels[fold], minlength=labels.max() + 1) for fold in folds])
    return (counts / counts.sum(0)).std(0).mean()


@pytest.mark.filterwarnings("ignore:Fold . has no sample")
@pytest.mark.parametrize(("patients", "classes"), [(16, 2), (40, 3), (200, 5), (1000, 2)])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["by patient", "by tile"])
def test_folds_are_as_even_as_scikit_learns(tmp_path, patients, classes, is_mixed):
    ours, theirs = [], []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        groups = np.repeat(np.arange(patients), rng.lognormal(3, 0.8, patients).astype(int) + 1)
        labels = (groups + is_mixed * rng.binomial(2, 0.2, len(groups))) % classes
        batch = {"index": np.arange(len(groups))}
        cache = build([batch], None, tmp_path / str(seed), batched=True, workers=1)
        folds = cache.folds(5, by=groups, stratify=labels, seed=seed)
        ours.append(spread(labels, [validation.column("index") for _, validation in folds]))
        peer = StratifiedGroupKFold(5).split(groups, labels, groups)
        theirs.append(spread(labels, [validation for _, validation in peer]))
    assert np.mean(ours) <= np.mean(theirs)
