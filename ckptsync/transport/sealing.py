"""Handing the token to an engine's workers over a channel that others may read, as vLLM's RPC between machines is.

Each worker makes a key pair, and the token is encrypted to it. All of it is text, so that any RPC can carry it.
"""

import hashlib
from collections.abc import Iterable

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from ckptsync.errors import ReplicaError

Sealed = dict[str, str]  # by the public key of each recipient

_KEY_BYTES = 32
_NONCE = bytes(12)  # no key is used twice


def _cipher(shared: bytes, sender: bytes, recipient: bytes) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(hashlib.sha256(shared + sender + recipient).digest())


def seal(token: str | None, recipients: Iterable[str]) -> Sealed | None:
    if token is None:
        return None
    sealed = {}
    for recipient in recipients:
        once, theirs = X25519PrivateKey.generate(), bytes.fromhex(recipient)
        ours = once.public_key().public_bytes_raw()
        cipher = _cipher(once.exchange(X25519PublicKey.from_public_bytes(theirs)), ours, theirs)
        sealed[recipient] = (ours + cipher.encrypt(_NONCE, token.encode(), None)).hex()
    return sealed


class Recipient:
    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public = self._key.public_key().public_bytes_raw().hex()

    def open(self, sealed: Sealed | None) -> str | None:
        if sealed is None:
            return None
        if self.public not in sealed:
            raise ReplicaError("This worker was replaced while the replica attached. Restart the replica.")
        letter = bytes.fromhex(sealed[self.public])
        theirs, text = letter[:_KEY_BYTES], letter[_KEY_BYTES:]
        shared = self._key.exchange(X25519PublicKey.from_public_bytes(theirs))
        return _cipher(shared, theirs, bytes.fromhex(self.public)).decrypt(_NONCE, text, None).decode()
