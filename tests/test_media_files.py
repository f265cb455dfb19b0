"""From the files of pictures and sound to features: against transformers, and each variant of a
format against the plain file."""

import hashlib
import io
import itertools
import json
import random
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from media_files import CLIPS, PICTURES, chord, clip, interlaced_png, picture, png, recorded, saved
from PIL import Image, ImageOps, PngImagePlugin

REFERENCE = np.load(Path(__file__).parent / "fixtures" / "features.npz")
PHOTO = picture(150, 101)
SPEECH = clip(12_000)


@pytest.fixture
def decode(command, binary, tmp_path):
    """Reports on each file, with its features if it has any. No file's name tells its format."""
    numbers = itertools.count()

    def run(*files, budget=70):
        paths = [tmp_path / f"{next(numbers)}.gif" for _ in files]
        for path, data in zip(paths, files, strict=True):
            path.write_bytes(data)
        driver = [*command[:-1], binary.parent / "drive_media", str(budget), *paths]
        done = subprocess.run(driver, capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, ""), "the library must not print"
        reports = [json.loads(line) for line in done.stdout.splitlines()]
        for path, report in zip(paths, reports, strict=True):
            if "format" in report:
                report["features"] = np.fromfile(f"{path}.f32", np.float32)
                assert np.isfinite(report["features"]).all()
            else:
                assert report.get("refused", report.get("error")).startswith(f"{path}: ")
        return reports if len(reports) > 1 else reports[0]

    return run


def exif(orientation, order="<"):
    block = Image.Exif()
    block.endian, block[0x10F], block[0x112] = order, "A camera", orientation
    return block.tobytes()


def id3(size):
    length = bytes(size >> shift & 0x7F for shift in (21, 14, 7, 0))
    return b"ID3\4\0\0" + length + (b"\xff\xfb\x90\0" * size)[:size]


# ---- Against transformers ----


@pytest.mark.parametrize(("width", "height", "budget"), PICTURES)
def test_patches_have_the_reference_s_bits(decode, width, height, budget):
    found = decode(saved(picture(width, height), compress_level=0), budget=budget)
    columns, rows = REFERENCE[f"grid {width}x{height}"]
    assert (found["grid"], found["tokens"]) == ([columns, rows], columns * rows // 9)
    assert hashlib.sha256(found["features"]).hexdigest() == REFERENCE[f"sha256 {width}x{height}"]


@pytest.mark.parametrize("count", CLIPS)
def test_mels_are_the_reference_s(decode, count):
    found = decode(recorded(clip(count)))
    assert found["parts"] == [[frames, -(-frames // 4)] for frames in REFERENCE[f"frames {count}"]]
    mels = found["features"].reshape(-1, 128)
    np.testing.assert_allclose(mels[-40:], REFERENCE[f"last mels {count}"], rtol=0, atol=2e-4)


def test_the_hash_follows_the_content_and_the_budget(decode):
    first, again, other = decode(saved(PHOTO), saved(PHOTO), saved(picture(150, 101, seed=1)))
    assert first["hash"] == again["hash"] != other["hash"]
    assert decode(saved(PHOTO), budget=140)["hash"] != first["hash"]


# ---- As phones and editors save them ----


def translucent(mode):
    image = PHOTO.convert(mode)
    image.putalpha(picture(150, 101, seed=2).getchannel("R"))
    return image


def deep_png(mode, colour):
    pixels = np.asarray(PHOTO.convert(mode)).astype(np.uint16) * 257
    return png(*PHOTO.size, 16, colour, pixels.astype(">u2"))


PICTURE_VARIANTS = {
    "JPEG": lambda: saved(PHOTO, "JPEG"),
    "JPEG 4:4:4": lambda: saved(PHOTO, "JPEG", subsampling=0, restart_marker_rows=1),
    "progressive JPEG": lambda: saved(PHOTO, "JPEG", progressive=True),
    "grey JPEG": lambda: saved(PHOTO.convert("L"), "JPEG"),
    "CMYK JPEG": lambda: saved(
        Image.frombytes("CMYK", PHOTO.size, translucent("RGB").tobytes()), "JPEG"
    ),
    "JPEG with a second picture": lambda: saved(
        PHOTO, "MPO", save_all=True, append_images=[picture(8, 8)]
    ),
    "JPEG with XMP": lambda: saved(PHOTO, "JPEG", xmp=b"<x/>", exif=exif(6, ">")),
    "palette PNG": lambda: saved(PHOTO.quantize(16), bits=4),
    "palette PNG with a clear colour": lambda: saved(PHOTO.quantize(16), transparency=3),
    "grey PNG": lambda: saved(PHOTO.convert("L")),
    "one-bit PNG": lambda: saved(PHOTO.convert("1")),
    "16-bit PNG": lambda: deep_png("RGB", 2),
    "translucent PNG": lambda: saved(translucent("RGB")),
    "translucent grey PNG": lambda: saved(translucent("L")),
    "interlaced PNG": lambda: interlaced_png(PHOTO),
    "PNG with EXIF": lambda: saved(PHOTO, exif=exif(8)),
    "PNG with a long profile": lambda: saved(
        PHOTO, icc_profile=random.Random(0).randbytes(1_040_000)
    ),
    "WebP": lambda: saved(PHOTO, "WEBP"),
    "lossless WebP": lambda: saved(PHOTO, "WEBP", lossless=True),
    "translucent WebP": lambda: saved(translucent("RGB"), "WEBP"),
    "WebP with EXIF": lambda: saved(PHOTO, "WEBP", exif=exif(6)),
    **{f"orientation {n}": lambda n=n: saved(PHOTO, "JPEG", exif=exif(n)) for n in range(10)},
    **{
        f"shrunk, orientation {n}": lambda n=n: saved(picture(1100, 613), "JPEG", exif=exif(n))
        for n in (3, 7)
    },
}


@pytest.mark.parametrize("variant", PICTURE_VARIANTS)
def test_a_picture_is_what_a_viewer_shows(decode, variant):
    data = PICTURE_VARIANTS[variant]()
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    paper = Image.new("RGB", shown.size, "white")
    paper.paste(shown, mask=shown)
    found, plain = decode(data, saved(paper, icc_profile=None, compress_level=0))
    assert found["size"] == list(shown.size)
    np.testing.assert_array_equal(found["features"], plain["features"])


def test_16_bits_of_grey_are_scaled_and_not_clipped(decode):
    found, plain = decode(deep_png("L", 0), saved(PHOTO.convert("L")))
    np.testing.assert_array_equal(found["features"], plain["features"])


def from_a_pipe(data):
    """The header of a writer that could not go back to fill in the length."""
    if data.startswith(b"fLaC"):
        return data[:22] + bytes(4) + data[26:]
    return data[:4] + b"\xff" * 4 + data[8:40] + b"\xff" * 4 + data[44:]


def test_lossless_sound_gives_the_plain_file_s_features(decode):
    scaled, apart = SPEECH / 32_768, clip(len(SPEECH), seed=1) // 2
    plain, *variants = decode(
        recorded(SPEECH),
        *(recorded(SPEECH, subtype=subtype) for subtype in ("PCM_24", "PCM_32")),
        *(recorded(scaled, subtype=subtype) for subtype in ("FLOAT", "DOUBLE")),
        recorded(np.stack([SPEECH + apart, SPEECH - apart], 1)),
        recorded(np.stack([SPEECH] * 6, 1), kind="WAVEX"),
        recorded(SPEECH, kind="RF64"),
        recorded(SPEECH, kind="FLAC", subtype="PCM_24"),
        id3(5000) + recorded(SPEECH, kind="FLAC"),
        from_a_pipe(recorded(SPEECH)),
        from_a_pipe(recorded(SPEECH, kind="FLAC")),
    )
    for variant in variants:
        np.testing.assert_array_equal(variant.get("features", variant), plain["features"])


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None), ("WAV", "ULAW"), ("WAV", "PCM_U8")],
)
def test_lossy_sound_is_what_a_player_plays(decode, kind, subtype):
    data = recorded(np.stack([SPEECH, clip(len(SPEECH), seed=1)], 1), kind=kind, subtype=subtype)
    played, _ = soundfile.read(io.BytesIO(data), dtype="float32")
    found, tagged, plain = decode(
        data, id3(70_000) + data + b"TAG".ljust(128), recorded(played, subtype="FLOAT")
    )
    assert found["seconds"] == 0.75
    np.testing.assert_array_equal(tagged.get("features", tagged), found["features"])
    np.testing.assert_allclose(np.exp(found["features"]), np.exp(plain["features"]), atol=1e-3)


def test_all_of_an_mp3_without_a_header_is_used(decode):
    """Its first frames are its biggest, so that a length guessed from them falls short."""
    samples = np.concatenate([SPEECH, np.zeros(48_000, np.int16)])
    data = recorded(samples, kind="MP3", bitrate_mode="VARIABLE", compression_level=0.1)
    bare, twice = decode(data.replace(b"Xing", bytes(4), 1), data + id3(100) + data)
    assert 3.75 <= bare["seconds"] < 4
    assert 7.5 <= twice["seconds"] < 8


def assert_sounds_alike(found, plain):
    """Tones keep their level, and what the filter lets through is 100 dB below the loudest."""
    found, plain = np.exp(found["features"]), np.exp(plain["features"])
    np.testing.assert_allclose(found, plain, rtol=1e-3, atol=1e-5 * plain.max())


@pytest.mark.parametrize("rate", [8000, 11_025, 22_050, 44_100, 48_000, 192_000])
def test_any_rate_sounds_the_same(decode, rate):
    samples = chord(1, rate)
    if rate > 24_000:
        samples *= 1 + np.sin(2 * np.pi * 11_900 * np.arange(rate) / rate) / 4  # must not alias
    found, plain = decode(
        recorded(samples, rate, subtype="FLOAT"), recorded(chord(1, 16_000), subtype="FLOAT")
    )
    assert_sounds_alike(found, plain)


def test_windows_of_a_resampled_clip_lose_nothing(decode):
    found, plain, barely = decode(
        *(recorded(chord(31, rate), rate, subtype="FLOAT") for rate in (8000, 16_000)),
        recorded(clip(480_000 + 160)),
    )
    assert found["parts"] == [[2999, 750], [99, 25]]
    assert_sounds_alike(found, plain)
    assert barely["parts"] == [[2999, 750]]


# ---- Bad input ----

SAMPLES = {
    "JPEG": lambda: saved(PHOTO, "JPEG", exif=exif(6)),
    "progressive JPEG": lambda: saved(PHOTO, "JPEG", progressive=True),
    "PNG": lambda: saved(PHOTO, exif=exif(6)),
    "WebP": lambda: saved(PHOTO, "WEBP", exif=exif(6)),
    "WAV": lambda: recorded(SPEECH, 22_050),
    "RF64 WAV": lambda: recorded(SPEECH, kind="RF64"),
    "FLAC": lambda: recorded(SPEECH, kind="FLAC"),
    "Ogg": lambda: recorded(clip(40_000), kind="OGG"),
    "MP3": lambda: recorded(SPEECH, kind="MP3"),
}


def complaint(report):
    return report.get("refused") or report.get("error") or "accepted"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_cut_file_is_an_error(decode, name):
    data = SAMPLES[name]()
    whole, *cut = decode(data, *(data[:size] for size in (20, len(data) // 2, len(data) - 9)))
    assert whole["format"] == name.split()[-1]
    for report in cut:
        assert f"the {name.split()[-1]} file is c" in complaint(report)  # cut short, or corrupt


@pytest.mark.parametrize("name", ["JPEG", "PNG", "FLAC", "Ogg", "MP3"])
def test_a_hole_in_a_file_is_an_error(decode, name):
    data = SAMPLES[name]()
    at = len(data) * 2 // 3
    assert f"the {name} file is c" in complaint(decode(data[:at] + data[at + 500 :]))


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_never_crashes_or_prints(decode, name):
    chance, files = random.Random(name), [SAMPLES[name]()]
    for _ in range(30):
        data = bytearray(files[0])
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(chance.choice([60, 700, len(data)]))] = chance.randrange(256)
        files.append(data)
    assert {"format", "refused"} <= {key for report in decode(*files) for key in report}


def many_scans():
    data = saved(PHOTO.convert("L"), "JPEG", progressive=True)
    first = data.index(b"\xff\xda")
    scan = bytearray(data[first : data.index(b"\xff\xc4", first)])
    scan[9] = 0  # of all bits at once, so that it may be repeated
    return data[:first] + scan * 200 + b"\xff\xd9"


def huge_jpeg():
    data = saved(PHOTO, "JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", 12_000, 12_000) + data[at + 4 :]


def long_flac():
    data = recorded(SPEECH, kind="FLAC")
    return data[:22] + (16_000 * 1801).to_bytes(4) + data[26:]


def animated(kind):
    return saved(PHOTO, kind, save_all=True, append_images=[picture(150, 101, seed=1)])


REFUSED = {
    "the file is empty": lambda: b"",
    "neither a picture (JPEG, PNG or WebP) nor sound": lambda: b"Dear Sir,\n",
    "HEIC is not supported; convert it to JPEG": lambda: b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "M4A is not supported; convert it to WAV": lambda: b"\0\0\0\x1cftypM4A \0\0\0\0M4A mp42",
    "AAC is not supported": lambda: id3(20) + b"\xff\xf1\x50\x80",
    "GIF is not supported": lambda: saved(PHOTO, "GIF"),
    "TIFF is not supported": lambda: saved(PHOTO, "TIFF"),
    "AIFF is not supported": lambda: recorded(SPEECH, kind="AIFF"),
    "the PNG file is animated": lambda: animated("PNG"),
    "the WebP file is animated": lambda: animated("WEBP"),
    "several streams": lambda: recorded(SPEECH, kind="OGG") * 2,
    "the clip is empty": lambda: recorded(SPEECH[:0]),
    "the clip is too short": lambda: recorded(SPEECH[:160]),
    "the MP3 file is cut short": lambda: id3(500)[:100],
    "12000 x 12000 pixels, and the limit is": huge_jpeg,
    "65535 a side": lambda: png(2_000_000, 1, 8, 2, []),
    "limit of 30 minutes": long_flac,
    "500 samples a second": lambda: recorded(SPEECH, 500),
}


@pytest.mark.parametrize("words", REFUSED)
def test_the_header_is_enough_to_refuse(decode, words):
    assert words in decode(REFUSED[words]())["refused"]


def test_a_long_comment_is_skipped(decode):
    notes = PngImagePlugin.PngInfo()
    notes.add_text("workflow", "x" * (3 << 20))
    found, plain = decode(saved(PHOTO, pnginfo=notes), saved(PHOTO))
    np.testing.assert_array_equal(found.get("features", found), plain["features"])


def test_what_only_decoding_can_find(decode):
    scans, nan = decode(many_scans(), recorded(np.full(999, np.nan), subtype="FLOAT"))
    assert "over 100 scans" in scans["error"]
    assert "a sample is no number" in nan["error"]


def test_a_budget_must_be_one_that_the_model_knows(decode):
    assert (
        "70, 140, 280, 560 or 1120 tokens, not 100" in decode(saved(PHOTO), budget=100)["refused"]
    )


# ---- Memory ----

LARGE = {
    "JPEG": (8 << 20, lambda image: saved(image, "JPEG", exif=exif(6))),
    "PNG": (8 << 20, lambda image: saved(image, compress_level=1)),
    "progressive JPEG": (32 << 20, lambda image: saved(image, "JPEG", progressive=True)),
    "interlaced PNG": (32 << 20, interlaced_png),
    "WebP": (32 << 20, lambda image: saved(image, "WEBP", method=0)),
    "lossless WebP": (
        96 << 20,
        lambda image: saved(image, "WEBP", lossless=True, method=0, quality=0),
    ),
}


@pytest.mark.parametrize("name", LARGE)
def test_decoding_stays_inside_its_scratch(decode, name, own_memory):
    most, save = LARGE[name]
    found = decode(save(PHOTO.resize((3000, 2000), Image.Resampling.NEAREST)))
    assert found["growth"] <= found["scratch"] <= most
