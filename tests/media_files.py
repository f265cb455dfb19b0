"""Pictures and sound for tests: the same pixels and samples on any machine."""

import io
import struct
import zlib

import numpy as np
import soundfile
from PIL import Image

# (width, height, token budget): shrunk, enlarged, left alone, and each side too thin for a token.
PICTURES = [
    (2001, 1333, 70),
    (640, 480, 280),
    (97, 211, 140),
    (960, 672, 280),
    (1, 1, 70),
    (5000, 7, 70),
    (9, 3000, 280),
    (700, 1500, 560),
    (333, 333, 1120),
]
# Samples at 16 kHz: the shortest clip, either side of a new frame, and two windows.
CLIPS = [161, 320, 321, 8000, 480_000 + 4321]


def noise(count, seed):
    """Bytes that look random, from arithmetic that no release of numpy will change."""
    x = (np.arange(count, dtype=np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (x >> np.uint64(56)).astype(np.int64)


def picture(width, height, seed=0):
    """Ramps, hard edges and grain, with no symmetry."""
    y, x = np.mgrid[:height, :width]
    planes = [x * 255 // width, y * 255 // height, (x // 13 + y // 7) % 3 // 2 * 255]
    grain = noise(height * width * 3, seed).reshape(height, width, 3) // 8 - 16
    return Image.fromarray(np.clip(np.stack(planes, -1) + grain, 0, 255).astype(np.uint8))


def clip(count, seed=0):
    """A rising sawtooth in hiss, as 16-bit samples."""
    t = np.arange(count) % 20_000
    return ((t * (600 + t // 8) % 65_536 - 32_768) // 4 + noise(count, seed) * 8).astype(np.int16)


def chord(seconds, rate):
    """The same smooth sound at any rate."""
    t = np.arange(round(seconds * rate)) / rate
    swell = np.sin(np.pi * t / seconds) ** 2
    return swell * sum(np.sin(2 * np.pi * hertz * t) for hertz in (220, 997, 3100)) / 5


def saved(image, kind="PNG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def recorded(samples, rate=16_000, kind="WAV", subtype=None, **options):
    out = io.BytesIO()
    soundfile.write(out, samples, rate, format=kind, subtype=subtype, **options)
    return out.getvalue()


def png(width, height, depth, colour, rows, interlaced=False):
    """For the kinds of PNG that Pillow cannot write."""

    def chunk(name, data):
        return struct.pack(">I4s", len(data), name) + data + zlib.crc32(name + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows), 1)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


def interlaced_png(image):
    pixels = np.asarray(image)
    adam7 = ["0088", "4088", "0448", "2044", "0224", "1022", "0112"]
    passes = [pixels[y::dy, x::dx] for x, y, dx, dy in (map(int, step) for step in adam7)]
    return png(*image.size, 8, 2, [row for rows in passes for row in rows], interlaced=True)
