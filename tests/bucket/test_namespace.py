"""The guard of the gs:// tests, and those tests themselves. Nothing here opens a gs:// path."""

import subprocess
import sys

import pytest

from tests.bucket import namespace, server
from tests.bucket.namespace import MARK, ROOT, SETTINGS, NotIsolatedError


@pytest.fixture
def looks_isolated(monkeypatch):
    """Passes every check. No server may start, whatever the guard says."""
    monkeypatch.setattr(namespace, "interfaces", lambda: ["lo"])
    monkeypatch.setattr(namespace, "this_namespace", lambda: "net:[1]")
    monkeypatch.setattr(server, "_Manager", None)
    for name, value in {**SETTINGS, MARK: "net:[1]"}.items():
        monkeypatch.setenv(name, value)
    namespace.require_isolation()


def test_no_bucket_is_given_in_an_ordinary_test(monkeypatch):
    monkeypatch.setattr(server, "_Manager", None)
    with pytest.raises(NotIsolatedError, match="Refusing gs://"), server.serving():
        pass


def test_another_interface_is_refused(looks_isolated, monkeypatch):
    monkeypatch.setattr(namespace, "interfaces", lambda: ["lo", "eth0"])
    with pytest.raises(NotIsolatedError, match="eth0"), server.serving():
        pass


@pytest.mark.parametrize("name", [MARK, *SETTINGS])
def test_a_missing_setting_is_refused(looks_isolated, monkeypatch, name):
    monkeypatch.delenv(name)
    with pytest.raises(NotIsolatedError, match="Refusing gs://"), server.serving():
        pass


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_with_the_real_client(tmp_path):
    """Runs tests/bucket/inside in one process, since each would have to import TensorFlow."""
    if reason := namespace.why_unavailable():
        pytest.skip(f"gs:// is tested only in a loopback-only network namespace, and {reason}")
    files = sorted((ROOT / "tests/bucket/inside").glob("check_*.py"))
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inside'}"]
    command = namespace.isolated(sys.executable, "-m", "pytest", *options, *files)
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-4000:]
    assert "skipped" not in done.stdout
