"""Public-key encryption of one message, with X25519, HKDF and ChaCha20-Poly1305."""

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_KEY_SIZE = 32
# A constant nonce is safe, since each message has a key of its own.
_NONCE = bytes(12)


class KeyPair:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw()

    def _cipher(self, other: bytes, context: bytes) -> ChaCha20Poly1305:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(other))
        return ChaCha20Poly1305(HKDF(SHA256(), _KEY_SIZE, None, context).derive(shared))

    def decrypt(self, encrypted: bytes) -> bytes:
        sender, text = encrypted[:_KEY_SIZE], encrypted[_KEY_SIZE:]
        return self._cipher(sender, sender + self.public).decrypt(_NONCE, text, None)


def encrypt_to(message: bytes, recipient: bytes) -> bytes:
    own = KeyPair()
    cipher = own._cipher(recipient, own.public + recipient)
    return own.public + cipher.encrypt(_NONCE, message, None)
