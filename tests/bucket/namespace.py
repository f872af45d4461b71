"""Runs a command where a cloud's client can reach nothing but the test servers.

Such a client has its cloud's addresses built in, and without credentials it asks a metadata
address for some. So it runs only in a network namespace that has nothing but loopback.

    python -m tests.bucket.namespace COMMAND ...
"""

import datetime
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Nothing else listens in a new namespace.
PORT = 3128
SETTINGS = {
    "https_proxy": f"http://127.0.0.1:{PORT}",
    # gRPC would take the proxy too, to reach a TensorFlow worker on loopback.
    "no_grpc_proxy": "127.0.0.1",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test-token",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
# Names the namespace that this module set up.
MARK = "BUCKET_TEST_NAMESPACE"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_CLIENTS_VARIABLES = ("GOOGLE_", "GCE_", "GCS_", "AWS_", "AZURE_", "FSSPEC_", "RCLONE_", "MINIO_")
_HOSTS = ("www.googleapis.com", "storage.googleapis.com")


class NotIsolatedError(RuntimeError):
    pass


def interfaces():
    return [name for _, name in socket.if_nameindex()]


def this_namespace():
    return os.readlink("/proc/self/ns/net")


def require_isolation():
    """Raises unless this process was started by `isolated`, with its settings unchanged."""
    if interfaces() != ["lo"]:
        raise NotIsolatedError(f"Refusing gs://: this network has {interfaces()}, not only lo.")
    if os.environ.get(MARK) != this_namespace():
        raise NotIsolatedError("Refusing gs://: start this with python -m tests.bucket.namespace.")
    for name, value in SETTINGS.items():
        if os.environ.get(name) != value:
            raise NotIsolatedError(f"Refusing gs://: {name} is not {value!r}.")


def why_unavailable():
    """None if this machine can make such a namespace."""
    code = "import socket; print(*(name for _, name in socket.if_nameindex()))"
    try:
        command = ["unshare", "-rn", sys.executable, "-c", code]
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        return "there is no `unshare` command"
    if done.returncode:
        return f"`unshare -rn` is not allowed: {done.stderr.strip()}"
    if done.stdout.split() != ["lo"]:
        return f"a new network namespace has more than loopback: {done.stdout.strip()}"
    return None


def isolated(*command):
    """The command line that runs `command` in a new namespace. Run it in `ROOT`."""
    return [sys.executable, "-m", __spec__.name, *map(str, command)]


def _write_certificate(path):
    """A key and a certificate for Google's names, which only this namespace trusts."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test bucket")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([*map(x509.DNSName, _HOSTS)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, unencrypted = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, unencrypted)
    path.write_bytes(certificate.public_bytes(pem) + secret)


def _run_inside(command):
    if interfaces() != ["lo"]:
        raise NotIsolatedError(f"The new namespace has {interfaces()}, not only lo.")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(_CLIENTS_VARIABLES)
    }
    with tempfile.TemporaryDirectory() as folder:
        certificate = Path(folder) / "bucket.pem"
        _write_certificate(certificate)
        ours = {**SETTINGS, MARK: this_namespace(), "CURL_CA_BUNDLE": str(certificate)}
        return subprocess.run(command, env=inherited | ours).returncode


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        sys.exit(_run_inside(sys.argv[2:]))
    os.execvp("unshare", ["unshare", "-rn", *isolated("--inside", *sys.argv[1:])])
