"""A copy of the engine that starts in half the time, and renders exactly the same frames.

The engine decodes all of its images when a process opens its first env, which takes two seconds.
The tests start about 400 such processes. This copy stores the large images without compression.
tests/games/test_engine.py compares its frames with the original's, on every game.
"""

import shutil
import struct
import zlib

import numpy as np
from PIL import Image


def copy_uncompressed(engine, target):
    shutil.copytree(engine, target)
    for path in target.glob("procgen/data/assets/**/*.png"):
        with Image.open(path) as image:
            if image.width * image.height < 20_000:
                continue
            pixels = np.asarray(image.convert("RGBA"))
        opaque = pixels[..., 3].min() == 255
        path.write_bytes(_plain_png(pixels[..., :3] if opaque else pixels))


def _plain_png(pixels):
    """Encode `pixels` as a PNG with no compression and no row filters."""
    height, width, channels = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # A leading 0 means no filter.
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", width, height, 8, {3: 2, 4: 6}[channels]),
        b"IDAT" + zlib.compress(rows.tobytes(), level=0),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
