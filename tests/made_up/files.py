"""Small files and signatures, in base64."""

import base64
import hashlib

from tests.samples import pdf, png


def encoded(data):
    return base64.b64encode(data).decode()


def signature(seed):
    """Its first bytes spell ``++//``, where the two alphabets of base64 differ."""
    return encoded(b"\xfb\xef\xff" + hashlib.sha512(seed.encode()).digest())


PNG = encoded(png(24, 16, noise=True).data)
PDF = encoded(pdf(2).data)
WAV = encoded(b"RIFF\x24\0\0\0WAVEfmt " + bytes(28))
