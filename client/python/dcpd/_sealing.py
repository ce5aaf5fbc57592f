"""Encrypting a message to the holder of one key: X25519, HKDF and ChaCha20-Poly1305."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_SIZE = 32
# Each message has a key of its own.
_NONCE = bytes(12)


class KeyPair:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def _cipher(self, other: bytes, context: bytes) -> ChaCha20Poly1305:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(other))
        return ChaCha20Poly1305(HKDF(SHA256(), _KEY_SIZE, None, context).derive(shared))

    def unseal(self, sealed: bytes) -> bytes:
        sender, text = sealed[:_KEY_SIZE], sealed[_KEY_SIZE:]
        return self._cipher(sender, sender + self.public).decrypt(_NONCE, text, None)


def seal(message: bytes, recipient: bytes) -> bytes:
    own = KeyPair()
    cipher = own._cipher(recipient, own.public + recipient)
    return own.public + cipher.encrypt(_NONCE, message, None)
