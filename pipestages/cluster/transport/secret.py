"""The secret that the hosts of a cluster share: one file with a private key and its self-signed certificate."""

import os
import ssl
import subprocess
import tempfile
from pathlib import Path
from typing import Optional

import platformdirs

from pipestages.base.filesystem.files import flush_to_disk, read_text
from pipestages.cluster.transport.relay import Credentials
from pipestages.errors import UserError

_REQUEST = """
[req]
prompt = no
distinguished_name = name
x509_extensions = extensions
[name]
CN = pipestages cluster
[extensions]
basicConstraints = critical, CA:FALSE
"""
_OPENSSL = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -pkeyopt ec_param_enc:named_curve -nodes"


def secret_path(given: Optional[str]) -> Path:
    default = Path(platformdirs.user_config_dir("pipestages"), "cluster-secret.pem")
    return Path(os.path.abspath(os.path.expanduser(given))) if given else default


def make_secret(path: Path) -> bool:
    """False if there is one already. That is kept, since other hosts may have a copy."""
    if os.path.lexists(path):
        check_secret(path)
        return False
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".secret-", dir=str(path.parent)) as scratch:
        request, key, certificate = (Path(scratch, name) for name in ("request", "key", "certificate"))
        request.write_text(_REQUEST)
        _run_openssl("-days", "36500", "-config", str(request), "-keyout", str(key), "-out", str(certificate))
        key.write_text(key.read_text() + certificate.read_text())
        key.chmod(0o600)
        flush_to_disk(key)
        try:
            os.link(key, path)  # unlike a rename, it leaves alone what another host has made meanwhile
        except FileExistsError:
            return False
    return True


def find_secret(given: Optional[str]) -> str:
    """The path of a usable secret."""
    path = secret_path(given)
    if not path.exists():
        raise UserError(
            f"A cluster of several hosts needs a secret, and there is none at {path}. Make one with `pipestages "
            "secret`, and copy it there on each host, or name it with --secret-file. If you trust everyone who can "
            "reach these hosts to run code as you, give --trusted-network instead, or set PIPESTAGES_TRUSTED_NETWORK=1."
        )
    check_secret(path)
    return str(path)


def check_secret(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"The secret {path} is not a file.")
    status = path.stat()
    # A mounted secret belongs to root, and is handed over through its group.
    if status.st_mode & (0o077 if status.st_uid == os.geteuid() else 0o007):
        raise UserError(
            f"Other users can open the secret {path}. Run `chmod 600` on it, or replace it if they may have."
        )
    certificates = read_text(path, 1 << 16).count("-----BEGIN CERTIFICATE-----")
    try:
        Credentials(str(path))
    except ssl.SSLError:
        certificates = 0
    if certificates != 1:  # the signer in a chain would let in everyone else that it has signed for
        raise UserError(
            f"{path} is not a secret as `pipestages secret` writes it: a private key and its one certificate, as PEM "
            "text without a password. Copy it again, or make a new one."
        )


def _run_openssl(*arguments: str) -> None:
    try:
        run = subprocess.run([*_OPENSSL.split(), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except FileNotFoundError:
        raise UserError("Making a secret needs the `openssl` command. Install it, or use another machine.") from None
    if run.returncode:
        raise UserError(f"openssl could not make a secret: {' '.join(run.stdout.decode(errors='replace').split())}")
