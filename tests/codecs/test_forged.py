"""A cache from a stranger cannot exhaust memory or crash the process that reads it."""

import json
import sys

import msgspec
import pytest

from materialize import CorruptCacheError, build, load
from materialize.schema.fields import Field
from materialize.storage.envelope import wrap
from materialize.storage.folder import Folder
from materialize.storage.manifest import MANIFEST, read_manifest
from tests.codecs.samples import photo
from tests.support.helpers import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_forged_values_are_refused_under_a_memory_cap(tmp_path):
    report = json.loads(run_python("-m", "tests.codecs.forgeries", tmp_path, cwd=ROOT))
    outcomes = report["outcomes"]
    assert outcomes.pop("honest") == ["read", "read"]
    # NumPy's decoders stop at the end of the stated value, and may never meet the trap.
    assert outcomes.pop("zstd, a second frame", ["read", "refused"])[1] == "refused"
    assert len(outcomes) >= 14
    assert outcomes == {name: ["refused", "refused"] for name in outcomes}
    # Each forgery asks for 500 MB or more.
    assert report["growth"] < 300 << 20


@pytest.mark.parametrize(
    "field",
    [
        Field("uint8", (24, 32, 3), "gif"),
        Field("string", (24, 32, 3), "png"),
        Field("uint8", (24, 32, 3), "uint8@0..1"),
        Field("uint8", (2**20, 2**20, 3), "png"),
        Field("uint8", (24,), "jpeg:90"),
        Field("float16", (24, 32, 3), "png@0..1e30"),
    ],
    ids=str,
)
def test_a_forged_schema_is_refused_on_opening(path, field):
    build([photo(0)], 1, path, codecs={"value": "png"})
    manifest = read_manifest(Folder(path))
    schema = msgspec.structs.replace(manifest.schema, fields=(field,))
    (path / MANIFEST).write_bytes(wrap(2, {**manifest.written_fields(), "schema": schema}))
    with pytest.raises(CorruptCacheError, match="no field can be"):
        load(path)
