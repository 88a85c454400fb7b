"""The image decoder."""

import io
import re
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pixkiln.model_zoo import Classifier, read_image
from pixkiln.model_zoo.card import Preprocessing
from pixkiln.model_zoo.errors import InputError
from pixkiln.model_zoo.images.decoder import ImageError, read_pixels
from tests.support.images import encode
from tests.support.models import make_model

RED = Image.new("RGB", (40, 24), (255, 0, 0))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


def heic(image):
    content = io.BytesIO()
    pillow_heif.from_pillow(image).save(content)
    return content.getvalue()


def distance(a, b):
    """The mean absolute difference of two images, from 0 to 255."""
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIC"])
def test_each_format_is_recognised_by_its_content(tmp_path, kind):
    """replicate/dreambooth issue 23"""
    (tmp_path / "a.jpg").write_bytes(heic(RED) if kind == "HEIC" else encode(RED, kind))
    image = read_image(tmp_path / "a.jpg")
    assert (image.mode, image.size) == ("RGB", RED.size)
    assert distance(image, RED) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_exif_orientation_is_applied_exactly_once(kind):
    """fastai/fastai issue 3565"""
    upright = Image.new("RGB", (48, 32), "blue")
    upright.paste("red", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())
    image = read_image(content)
    assert distance(image, upright) < 8
    expected = read_pixels(upright, Preprocessing(size=32))
    for source in (content, image, Image.open(io.BytesIO(content))):
        assert distance(read_pixels(source, Preprocessing(size=32)), expected) < 8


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
def test_a_bad_file_is_refused_with_its_reason(content, reason):
    """ultralytics/ultralytics issue 4496"""
    with pytest.raises(ValueError, match=reason):
        read_image(content)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_red_is_red(kind):
    """pytorch/vision issue 6538"""
    assert distance(read_image(encode(RED.convert("CMYK"), kind)), RED) < 3


def test_16_bit_samples_keep_their_high_byte():
    """python-pillow/Pillow issue 2574"""
    deep = Image.fromarray(np.array([[0, 0x12FF, 0x8000, 0xFFFF]], np.uint16))
    assert np.asarray(read_image(encode(deep)))[0, :, 0].tolist() == [0, 0x12, 0x80, 0xFF]


def test_transparency_is_composited_on_white():
    """kohya-ss/sd-scripts issue 1269"""
    palette = Image.new("P", (4, 4), 0)
    for content in (encode(Image.new("RGBA", (4, 4))), encode(palette, transparency=0)):
        assert read_image(content).getpixel((0, 0)) == (255, 255, 255)


def test_a_200_megapixel_photo_is_read_and_the_limit_is_settable(monkeypatch):
    """open-edge-platform/geti_v2 issue 1486"""
    content = encode(Image.new("L", (16320, 12240), 90), "JPEG")
    assert distance(read_pixels(content, Preprocessing(size=64)), 90) < 2
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", "100000000")
    with pytest.raises(ValueError, match="16320x12240 is over the limit"):
        read_pixels(content[:1000], Preprocessing(size=64))


@pytest.mark.parametrize("limit", ["1e9", "1_000_000", " 5000.0 ", ""])
def test_the_pixel_limit_may_be_written_as_any_number(monkeypatch, limit):
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", limit)
    assert read_image(encode(RED)).size == RED.size


@pytest.mark.parametrize("limit", ["lots", "0", "-1", "nan", "inf"])
def test_a_bad_pixel_limit_is_named_and_not_blamed_on_an_image(monkeypatch, tmp_path, limit):
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", limit)
    message = f'PIXKILN_MAX_PIXELS is "{limit}"'
    with pytest.raises(InputError, match=message) as refusal:
        read_image(encode(RED))
    assert not isinstance(refusal.value, ImageError)
    with pytest.raises(InputError, match=message):
        Classifier.load(make_model(tmp_path))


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
def test_a_damaged_file_raises_no_exception_but_image_error(kind, offset, patch):
    content = encode(NOISE, kind)
    damaged = content[:offset] + patch + content[offset + len(patch) :]
    try:
        pixels = read_pixels(damaged, Preprocessing(size=16))
    except ImageError as error:
        assert damaged != content
        assert re.search("damaged|not an image|over the limit", str(error))
    else:
        assert pixels.shape == (16, 16, 3)


@pytest.mark.full
def test_real_photos_are_upright_in_all_eight_orientations(real_data):
    upright, *others = (read_image(path) for path in sorted(real_data.glob("orientation/*.jpg")))
    assert len(others) == 7
    for image in others:
        assert image.size == upright.size
        assert distance(image, upright) < 5


@pytest.mark.full
def test_real_png_files_become_rgb_on_white(real_data):
    images = {path.stem: read_image(path) for path in real_data.glob("png/*.png")}
    assert {image.mode for image in images.values()} == {"RGB"}
    assert (np.asarray(images["basn0g16"]) == 255).mean() < 0.05
    assert images["basn6a08"].getpixel((0, 0)) == (255, 255, 255)
    assert images["tm3n3p02"].getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.full
def test_a_real_phone_photo_decoded_at_reduced_size_matches_the_full_decode(real_data):
    photos = list(real_data.glob("phone/*"))
    assert photos
    for photo in photos:
        reduced = read_pixels(photo, Preprocessing(size=224))
        assert distance(reduced, read_image(photo).resize((224, 224))) < 4
