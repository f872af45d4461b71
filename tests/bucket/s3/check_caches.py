"""What works on a folder works on S3."""

from materialize import load
from materialize.maintenance.copy import copy
from tests.support.caches import counted
from tests.support.helpers import contents


def test_up_and_down(url, path, tmp_path):
    copy(counted(12, path, 4).path, url)
    assert len(load(url, local=tmp_path / "copy")) == 12
    assert contents(path).items() <= contents(tmp_path / "copy").items()
