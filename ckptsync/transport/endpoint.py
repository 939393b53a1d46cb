"""An address and the token that guards it."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import zmq

from ckptsync.errors import InputError
from ckptsync.transport import gate, ray_session, users

RAY_SCHEME = "ray+actor://"
SHORTEST_TOKEN = 16  # beyond loopback, where a recorded handshake lets anyone try guesses at leisure
STORE_SCHEMES = ("s3://", "gs://", "az://", "file://")

_BUCKET = re.compile(r"(s3|gs|az)://\w[\w.-]*(/(?!\.\.?(/|$))[\w.=+,-]+)*", re.ASCII)
_RAY_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_TCP = re.compile(r"tcp://(\[[0-9A-Fa-f:.]+\]|\w[\w.-]*|\*):(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    """An address that has been checked, with what it takes to connect there."""

    address: str
    # What another process needs to get in: the secret for ZMQ, and for Ray the address of this process's cluster.
    token: str | None = field(default=None, repr=False)
    interface: str | None = None  # where to listen, if not on the address's own host

    @classmethod
    def parse(cls, address: str, token: str | None = None, *, listening: bool = False) -> "Endpoint":
        """Checks what a user gave. The token defaults to CKPTSYNC_TOKEN. For a Ray address, joins the cluster."""
        token = _check_token(token)
        if isinstance(address, str):
            address = _plain(address)

        if isinstance(address, str) and address.startswith(STORE_SCHEMES):
            if token and len(token) < SHORTEST_TOKEN:
                raise InputError(
                    f"Whoever can read a store can try guesses at a token of under {SHORTEST_TOKEN} characters. "
                    "Make one with `openssl rand -hex 32`."
                )
            return cls(_store_address(address), token)

        if isinstance(address, str) and address.startswith(RAY_SCHEME):
            if not _RAY_NAME.fullmatch(address.removeprefix(RAY_SCHEME)):
                raise InputError(f"{address!r} needs a name of up to 200 letters, digits, '_', '-' and '.'.")
            if token:
                raise InputError(
                    f"A token cannot protect {address}: whoever can join the Ray cluster can read and replace the "
                    "weights. Leave out token= and unset CKPTSYNC_TOKEN, and guard the cluster with Ray's own "
                    "authentication (RAY_AUTH_MODE=token). Or use a tcp:// address."
                )
            return cls(address, ray_session.join())

        if isinstance(address, str) and (path := address.removeprefix("ipc://")) not in ("", address):
            if path.startswith("@") or "*" in path or not path.isprintable():
                raise InputError(f"{address!r} must name a plain file, such as ipc:///tmp/weights.sock.")
            longest = zmq.IPC_PATH_MAX_LEN - len(gate.SUFFIX)
            if len(os.fsencode(path := _absolute(path))) > longest:
                raise InputError(f"{path} is over the {longest} bytes that a socket's path may take.")
            return cls(f"ipc://{path}", token)

        match = _TCP.fullmatch(address) if isinstance(address, str) else None
        if not match or int(match[2]) > 65535:
            raise InputError(
                f"{address!r:.300} is not an address. Write tcp://HOST:PORT or ipc://PATH, or {RAY_SCHEME}NAME. "
                "For a store, write file://FOLDER or s3://BUCKET/PREFIX, or likewise gs:// or az://."
            )
        host, port = _spelled_out(match[1]), int(match[2])
        if not listening and (host == "*" or port == 0):
            raise InputError(f"Cannot dial {address}. Give the publisher's host and port (Publisher.address).")
        if not (token or is_loopback(host) or is_insecure()):
            raise InputError(
                f"{address} reaches beyond this machine, where anyone could read or replace the weights. Set the "
                "same CKPTSYNC_TOKEN on both sides, or CKPTSYNC_INSECURE=1 on a network that you trust."
            )
        if token and len(token) < SHORTEST_TOKEN and not is_loopback(host):
            raise InputError(
                f"{address} reaches beyond this machine, where a token of under {SHORTEST_TOKEN} characters can be "
                "guessed. Make one with `openssl rand -hex 32`."
            )
        endpoint = cls(f"tcp://{host}:{port}", token)
        if endpoint.is_private:
            users.check_distinct()
        return endpoint

    def store_beside(self, address: str | None) -> "Endpoint | None":
        """The store that goes with this address: itself, or the one that the user gave as well."""
        if address is None:
            return self if self.is_store else None
        if self.is_store:
            raise InputError(f"{self.address} is a store already. Leave out store=, which is for other addresses.")
        if not (isinstance(address, str) and address.startswith(STORE_SCHEMES)):
            raise InputError(
                f"{address!r:.300} is not a store. Write file://FOLDER, or s3://, gs:// or az://BUCKET/PREFIX."
            )
        return self.beside(address)

    def beside(self, address: str, *, listening: bool = False) -> "Endpoint":
        """Another address of the same kind, under the same guard."""
        return self.parse(address, None if self.is_ray else self.token, listening=listening)

    @property
    def is_ray(self) -> bool:
        return self.address.startswith(RAY_SCHEME)

    @property
    def is_store(self) -> bool:
        return self.address.startswith(STORE_SCHEMES)

    @property
    def is_private(self) -> bool:
        """Whether it is for this user's processes alone, as one on this machine is that no token guards."""
        is_local = bool(self.socket_file) or is_loopback(host_of(self.address) or "")
        return is_local and not self.token and not is_insecure()

    @property
    def socket_file(self) -> str | None:
        return self.address.removeprefix("ipc://") if self.address.startswith("ipc://") else None


def host_of(address: str) -> str | None:
    return address.removeprefix("tcp://").rpartition(":")[0] if address.startswith("tcp://") else None


def folder_of(address: str) -> Path | None:
    return Path(unquote(address.removeprefix("file://"))) if address.startswith("file://") else None


def _store_address(address: str) -> str:
    if folder := folder_of(address):
        if address == "file://" or not str(folder).isprintable():
            raise InputError(f"{address!r:.300} must name a folder, such as file:///data/run.")
        return "file://" + _absolute(os.path.expanduser(folder)).replace("%", "%25")
    if not _BUCKET.fullmatch(address := address.rstrip("/")):
        # It is not repeated, since it may have credentials in it.
        raise InputError(
            "A bucket's address must be like s3://BUCKET/PREFIX, of letters, digits and _.-=+, between the slashes. "
            "Credentials and the endpoint come from the environment."
        )
    return address


def is_name(host: str | None) -> bool:
    """Whether a host is a name, as opposed to an IP number or `*`."""
    return host is not None and host != "*" and not host.startswith("[") and not host.replace(".", "").isdigit()


def is_insecure() -> bool:
    return os.environ.get("CKPTSYNC_INSECURE") == "1"


def _plain(text: str) -> str:
    """The text as a plain str. A subclass, such as an enum's member, may format and compare in ways of its own."""
    return str.__str__(text)


def _absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except OSError as error:
        raise InputError(f"The working folder is gone, so {path} leads nowhere. Give an absolute path.") from error


def _spelled_out(host: str) -> str:
    """Other spellings of loopback, such as 127.1, in the usual one."""
    if host.lower() == "localhost":
        return "127.0.0.1"
    try:
        return socket.inet_ntoa(socket.inet_aton(host)) if host.startswith("127.") else host
    except OSError:
        return host


def _check_token(token: str | None) -> str | None:
    """The token, or else CKPTSYNC_TOKEN, without the line ending and byte-order mark of a file that it came from."""
    if token is None and not (token := os.environ.get("CKPTSYNC_TOKEN")):
        return None
    token = _plain(token).removeprefix("\ufeff").strip() if isinstance(token, str) else ""
    if not (token and token.isprintable()):
        raise InputError("A token (token= or CKPTSYNC_TOKEN) must be one line of printable text that is not empty.")
    return token


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
