"""Clients for S3, Google Cloud Storage and Azure, with the credentials that each cloud's tools use.

obstore moves the bytes. botocore and google-auth find the credentials, since obstore knows of no
profiles, single sign-on or federation.
"""

import datetime
import importlib.util
import os
import shutil
import ssl
import sys
import tempfile
import threading
import urllib.error
import urllib.request
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_AZURE = ("az", "abfs", "abfss")
SCHEMES = ("s3", "s3a", "gs", *_AZURE)
_VARIABLES = ("AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_")
# Both libraries renew a key well before its end, so this is only how often they are asked.
_KEY_LIFE = datetime.timedelta(minutes=6)
# About a minute in all.
RETRIES: dict[str, Any] = {"max_retries": 10, "retry_timeout": datetime.timedelta(minutes=2)}


class Bucket(NamedTuple):
    scheme: str
    name: str
    # The variables that say where it is, and who asks.
    settings: frozenset[tuple[str, str]]

    @classmethod
    def named(cls, scheme: str, name: str) -> "Bucket":
        settings = (item for item in os.environ.items() if item[0].startswith(_VARIABLES))
        return cls(scheme, name, frozenset(settings))


class Clients(NamedTuple):
    """obstore's stores for one bucket."""

    # It gives up on a silent connection. An upload hears nothing until its end.
    reader: Any
    writer: Any
    is_anonymous: bool


class _Process:
    """What does not outlive a fork."""

    def __init__(self, parent: "_Process | None" = None) -> None:
        self.lock = threading.Lock()
        self.clients: dict[Bucket, Clients] = {}
        self.has_dead_library = parent is not None and "obstore" in sys.modules
        # Freeing the parent's clients here could wait for one of its threads.
        self.parent = parent


_process = _Process()


def _after_fork() -> None:
    global _process
    _process = _Process(_process)


os.register_at_fork(after_in_child=_after_fork)


def clients_for(bucket: Bucket) -> Clients:
    with _process.lock:
        if _process.has_dead_library:
            _import_obstore_afresh()
            _process.has_dead_library = False
        if bucket not in _process.clients:
            _process.clients[bucket] = _connect(bucket)
        return _process.clients[bucket]


def forget(bucket: Bucket) -> None:
    """The next request looks for credentials again."""
    _process.clients.pop(bucket, None)


def _import_obstore_afresh() -> None:
    """Its threads start once for each loaded library, so after a fork every request would hang.

    A copy of its file is another library, which starts its own.
    """
    name = "obstore._obstore"
    file = str(sys.modules[name].__file__)
    for module in [module for module in sys.modules if module.split(".")[0] == "obstore"]:
        del sys.modules[module]
    with tempfile.TemporaryDirectory() as folder:
        spec = importlib.util.spec_from_file_location(name, shutil.copy(file, folder))
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    # This process may fork in its turn.
    sys.modules[name].__file__ = file


def _connect(bucket: Bucket) -> Clients:
    import obstore.store

    find = {"s3": _amazon, "s3a": _amazon, "gs": _google}.get(bucket.scheme, _azure)
    config, provider, certificates = find(bucket.name)
    # Only an endpoint that the user gave can be plain HTTP.
    options: dict[str, Any] = {"allow_http": True, "timeout": "30m", "connect_timeout": "20s"}
    if certificates:
        options["root_certificate"] = Path(certificates).read_bytes()

    def client(**more: str) -> Any:
        make: Callable[..., Any] = obstore.store.from_url
        return make(
            f"{bucket.scheme}://{bucket.name}",
            config=config,
            credential_provider=provider,
            client_options=options | more,
            retry_config=RETRIES,
        )

    return Clients(client(read_timeout="60s"), client(), "skip_signature" in config)


class _Access(NamedTuple):
    config: dict[str, Any]
    provider: Callable[[], dict[str, Any]] | None = None
    # A file of authorities to trust, besides the system's.
    certificates: str | None = None


def _soon() -> datetime.datetime:
    return datetime.datetime.now(datetime.timezone.utc) + _KEY_LIFE


def _amazon(bucket: str) -> _Access:
    import botocore.session
    from botocore.configprovider import ConfiguredEndpointProvider

    session = botocore.session.Session()
    profile, certificates = session.get_scoped_config(), session.get_config_variable("ca_bundle")
    endpoint = ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    host = endpoint.rstrip("/") if endpoint else f"https://s3.{region}.amazonaws.com"
    config = {
        "region": _region_of(f"{host}/{bucket}", certificates) or region,
        # Not every server that speaks S3 has it.
        "disable_bulk_delete": True,
        **({"endpoint": host} if endpoint else {}),
    }
    credentials = session.get_credentials()
    if credentials is None:
        return _Access({**config, "skip_signature": True}, None, certificates)

    def keys() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        named = {"access_key_id": key, "secret_access_key": secret, "token": token}
        return {**named, "expires_at": _soon()}

    return _Access(config, keys, certificates)


def _region_of(url: str, certificates: str | None) -> str | None:
    """obstore does not follow a bucket to another region. S3 names it even in a refusal."""
    context = ssl.create_default_context(cafile=certificates) if url[:6] == "https:" else None
    request = urllib.request.Request(url, method="HEAD")
    try:
        reply = urllib.request.urlopen(request, timeout=10, context=context)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    except OSError:
        # The first real request will say what is wrong.
        return None
    with reply:
        region: str | None = reply.headers["x-amz-bucket-region"]
    return region


def _google(_: str) -> _Access:
    """The graph reads through TensorFlow's client, so that client's two variables count here."""
    certificates = os.environ.get("CURL_CA_BUNDLE")
    if token := os.environ.get("GOOGLE_AUTH_TOKEN_FOR_TESTING"):
        return _Access({"bearer_token": token}, None, certificates)
    import google.auth
    from google.auth.transport.requests import Request

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*without a quota project")
            credentials, _project = google.auth.default(
                ["https://www.googleapis.com/auth/cloud-platform"]
            )
    except google.auth.exceptions.DefaultCredentialsError:
        return _Access({"skip_signature": True}, None, certificates)

    def fresh_token() -> dict[str, Any]:
        if not credentials.valid:
            credentials.refresh(Request())
        return {"token": credentials.token, "expires_at": _soon()}

    return _Access({}, fresh_token, certificates)


def _azure(_: str) -> _Access:
    """obstore reads Azure's variables itself."""
    return _Access({})
