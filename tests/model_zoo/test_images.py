import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pixkiln.model_zoo import read_image
from pixkiln.model_zoo._card import Preprocessing
from pixkiln.model_zoo._images import ImageError, read_pixels
from tests.support.images import encode

RED = Image.new("RGB", (40, 24), (255, 0, 0))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


def heic(image):
    content = io.BytesIO()
    pillow_heif.from_pillow(image).save(content)
    return content.getvalue()


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIC"])
def test_d6_each_format_is_read_by_content(tmp_path, kind):
    (tmp_path / "a.jpg").write_bytes(heic(RED) if kind == "HEIC" else encode(RED, kind))
    image = read_image(tmp_path / "a.jpg")
    assert (image.mode, image.size) == ("RGB", RED.size)
    assert distance(image, RED) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_d1_a_turned_photo_is_upright_and_stays_so(kind):
    upright = Image.new("RGB", (48, 32), "blue")
    upright.paste("red", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())
    image = read_image(content)
    assert distance(image, upright) < 8
    for source in (content, image, Image.open(io.BytesIO(content))):
        assert (
            distance(
                read_pixels(source, Preprocessing(size=32)),
                read_pixels(upright, Preprocessing(size=32)),
            )
            < 8
        )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (encode(NOISE, "JPEG")[:1500], "cut short"),
        (encode(NOISE)[:5000], "cut short"),
        (b"", "empty"),
        (b"<html><body>404</body></html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1", "not an image"),
    ],
    ids=["jpeg", "png", "empty", "html", "postscript"],
)
def test_d2_a_bad_file_is_refused_with_its_reason(content, reason):
    with pytest.raises(ValueError, match=reason):
        read_image(content)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_d3_cmyk_red_is_red(kind):
    assert distance(read_image(encode(RED.convert("CMYK"), kind)), RED) < 3


def test_d4_sixteen_bits_keep_their_high_byte():
    deep = Image.fromarray(np.array([[0, 0x12FF, 0x8000, 0xFFFF]], np.uint16))
    assert np.asarray(read_image(encode(deep)))[0, :, 0].tolist() == [0, 0x12, 0x80, 0xFF]


def test_d5_transparency_is_on_white():
    palette = Image.new("P", (4, 4), 0)
    for content in (encode(Image.new("RGBA", (4, 4))), encode(palette, transparency=0)):
        assert read_image(content).getpixel((0, 0)) == (255, 255, 255)


def test_d9_a_200_megapixel_photo_is_read_and_the_limit_is_settable(monkeypatch):
    content = encode(Image.new("L", (16320, 12240), 90), "JPEG")
    assert distance(read_pixels(content, Preprocessing(size=64)), 90) < 2
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", "100000000")
    with pytest.raises(ValueError, match="16320x12240 is over the limit"):
        read_pixels(content[:1000], Preprocessing(size=64))


def test_a_header_that_claims_too_much_is_refused_unread():
    content = bytearray(encode(RED))
    content[16:24] = struct.pack(">II", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(ValueError, match="over the limit"):
        read_image(bytes(content))


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP"]),
    st.integers(0, 99),
    st.binary(max_size=3),
)
def test_damage_gives_an_image_or_a_reason(kind, at, patch):
    content = encode(NOISE, kind)
    try:
        assert read_pixels(
            content[:at] + patch + content[at + len(patch) :], Preprocessing(size=16)
        ).shape == (
            16,
            16,
            3,
        )
    except ImageError as error:
        assert str(error)


@pytest.mark.full
def test_real_files(real_data):
    first, *turned = (read_image(p) for p in sorted(real_data.glob("orientation/*.jpg")))
    assert len(turned) == 7
    assert all(image.size == first.size and distance(image, first) < 5 for image in turned)
    pngs = {path.stem: read_image(path) for path in real_data.glob("png/*.png")}
    assert {image.mode for image in pngs.values()} == {"RGB"}
    assert (np.asarray(pngs["basn0g16"]) == 255).mean() < 0.05
    assert pngs["basn6a08"].getpixel((0, 0)) == pngs["tm3n3p02"].getpixel((0, 0)) == (255,) * 3
    for photo in real_data.glob("phone/*"):
        assert (
            distance(
                read_pixels(photo, Preprocessing(size=224)), read_image(photo).resize((224, 224))
            )
            < 4
        )
