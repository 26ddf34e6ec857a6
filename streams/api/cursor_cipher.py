"""Encrypts and authenticates cursors, whose log positions would reveal other callers' traffic."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_BASE64URL_PATTERN = re.compile("[A-Za-z0-9_-]+")


class CursorCipher:
    """The ciphertext reveals the plaintext's length, so positions must have a fixed width."""

    def __init__(self, secret: str, context: bytes = b"") -> None:
        """Derives the key from `secret`. A cursor is valid only with the same `context`."""
        self._cipher, self._context = AESSIV(sha256(secret.encode()).digest()), [context]

    def encrypt_cursor(self, plaintext: bytes) -> str:
        ciphertext = self._cipher.encrypt(plaintext, self._context)
        return urlsafe_b64encode(ciphertext).decode().rstrip("=")

    def decrypt_cursor(self, cursor: str) -> bytes:
        """Raises `ValueError` unless `encrypt_cursor` returned `cursor`."""
        if not _BASE64URL_PATTERN.fullmatch(cursor):
            raise ValueError("cursor is not base64url")
        ciphertext = urlsafe_b64decode(cursor + "=" * (-len(cursor) % 4))
        try:
            return self._cipher.decrypt(ciphertext, self._context)
        except InvalidTag:
            raise ValueError("cursor has an invalid authentication tag") from None
