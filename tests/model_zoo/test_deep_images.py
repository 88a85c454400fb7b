"""Images deeper than 8 bits, and the TIFF files that Pillow gets wrong."""

import io
import struct
import sys

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pixkiln.model_zoo import read_image
from pixkiln.model_zoo.card import DECODER_VERSION, Preprocessing
from pixkiln.model_zoo.images.decoder import ImageError, OpenedImage, Traits, read_pixels
from tests.support.images import encode
from tests.support.tiffs import tiff

RGB = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
GREY = RGB[..., 0]
TEN_BITS = (0, 1020)
RGB_10 = RGB.astype(np.uint16) * 4
GREY_10 = RGB_10[..., 0]
OPAQUE = np.full_like(GREY_10, 65535)


def png(samples):
    return imagecodecs.png_encode(np.ascontiguousarray(samples))


def planar(samples, **options):
    return tiff(np.moveaxis(samples, 2, 0), photometric="rgb", planarconfig="separate", **options)


def without_extra_samples_tag(content):
    """As OpenCV and many camera programs save four bands."""
    return content.replace(struct.pack("<HH", 338, 3), struct.pack("<HH", 65000, 3))


def decoded(content, value_range=None):
    return np.asarray(read_image(content, value_range=value_range))


def as_rgb(pixels):
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


DEEP_FILES = {
    "grey PNG": (png(GREY_10), TEN_BITS, GREY),
    "grey PNG with alpha": (png(np.dstack([GREY_10, OPAQUE])), TEN_BITS, GREY),
    "colour PNG": (png(RGB_10), TEN_BITS, RGB),
    "colour PNG with alpha": (png(np.dstack([RGB_10, OPAQUE])), TEN_BITS, RGB),
    "grey PGM": (b"P5 24 16 65535\n" + GREY_10.astype(">u2").tobytes(), TEN_BITS, GREY),
    "colour PPM": (b"P6 24 16 65535\n" + RGB_10.astype(">u2").tobytes(), TEN_BITS, RGB),
    "grey TIFF": (tiff(GREY_10), TEN_BITS, GREY),
    "big-endian": (tiff(GREY_10, byteorder=">", compression="lzw"), TEN_BITS, GREY),
    "big-endian BigTIFF": (tiff(GREY_10, byteorder=">", bigtiff=True), TEN_BITS, GREY),
    "white is zero": (tiff(65535 - GREY_10, photometric="miniswhite"), TEN_BITS, GREY),
    "colour TIFF": (tiff(RGB_10, compression="lzw", predictor=True), TEN_BITS, RGB),
    "planar": (planar(RGB_10), TEN_BITS, RGB),
    "planar tiles": (planar(RGB_10, tile=(16, 16), compression="zlib"), TEN_BITS, RGB),
    "signed": (tiff(GREY_10.astype(np.int16) - 1000), (-1000, 20), GREY),
    "signed bytes": (tiff((GREY.astype(int) - 128).astype(np.int8)), (-128, 127), GREY),
    "32 bits": (tiff(GREY.astype(np.uint32) + 2**31), (2**31, 2**31 + 255), GREY),
    "half floats": (tiff(GREY.astype(np.float16)), (0, 255), GREY),
    "floats": (
        tiff(GREY.astype("f4") / 10 - 5, byteorder=">", compression="zlib"),
        (-5, 20.5),
        GREY,
    ),
    "colour doubles": (tiff(RGB * 1e-9, photometric="rgb"), (0, 255e-9), RGB),
    "13 bands": (tiff(np.dstack([RGB_10] * 4 + [GREY_10]), planarconfig="contig"), TEN_BITS, RGB),
}


@pytest.mark.parametrize("kind", DEEP_FILES)
def test_a_deep_file_gives_the_pixels_of_its_8_bit_original(kind):
    """ultralytics/yolov5 issue 8481"""
    content, value_range, original = DEEP_FILES[kind]
    assert Traits.DEEP in OpenedImage(content).traits
    assert np.array_equal(decoded(content, value_range), as_rgb(original))


@pytest.mark.parametrize("kind", ["grey PNG", "colour PNG", "planar", "white is zero"])
def test_a_pillow_image_gives_the_same_pixels_as_its_file(kind):
    content, value_range, _ = DEEP_FILES[kind]
    preprocessing = Preprocessing(size=16, value_range=value_range, decoder_version=DECODER_VERSION)
    images = [Image.open(io.BytesIO(content))]
    if kind == "grey PNG":
        images += [Image.fromarray(GREY_10), Image.fromarray(GREY_10.astype(np.float32))]
    for image in images:
        assert np.array_equal(
            read_pixels(image, preprocessing), read_pixels(content, preprocessing)
        )


def test_a_range_clips_deep_images_and_leaves_8_bit_ones_alone():
    floats = np.array([[-1, 10, 14, 20, 99, np.nan, np.inf, -3.4e38]], np.float32)
    assert decoded(tiff(floats), (10, 20))[0, :, 0].tolist() == [0, 0, 102, 255, 255, 0, 0, 0]
    for content in (png(RGB), tiff(RGB), planar(RGB)):
        assert np.array_equal(decoded(content, (10, 20)), RGB)


def test_without_a_range_the_files_own_scale_applies():
    assert (decoded(tiff(np.zeros((8, 8), np.uint16), photometric="miniswhite")) == 255).all()
    assert np.array_equal(decoded(planar(RGB.astype(np.uint16) * 257)), RGB)
    assert np.array_equal(decoded(tiff(RGB / 255, photometric="rgb")), RGB)
    with pytest.raises(ImageError, match=r"outside 0 to 65535 .* without a value range"):
        decoded(DEEP_FILES["signed"][0])


def test_missing_data_is_not_measured():
    samples = GREY_10.astype(np.int16) + 100
    samples[:8] = -9999
    image = OpenedImage(tiff(samples, extratags=[(42113, "s", 0, "-9999")]))
    spread = image.samples().spread()
    assert (spread.minimum, spread.maximum) == (samples[8:].min(), samples[8:].max())
    assert OpenedImage(tiff(np.full((4, 4), np.nan, np.float32))).samples().spread() is None


@pytest.mark.parametrize(("samples", "value_range"), [(RGB, None), (RGB_10, TEN_BITS)])
def test_a_fourth_band_is_alpha_only_if_the_file_says_so(samples, value_range):
    bands = np.dstack([samples, np.zeros_like(samples[..., 0])])
    alpha = tiff(bands, photometric="rgb", extrasamples=["unassalpha"])
    infrared = tiff(bands, photometric="rgb", extrasamples=["unspecified"])
    assert (decoded(alpha, value_range) == 255).all()
    assert Traits.UNUSED_BANDS not in OpenedImage(alpha).traits
    for content in (infrared, without_extra_samples_tag(alpha)):
        assert np.array_equal(decoded(content, value_range), RGB)
        assert Traits.UNUSED_BANDS in OpenedImage(content).traits


@pytest.mark.parametrize("samples", [GREY_10, RGB_10], ids=["by Pillow", "by tifffile"])
def test_a_deep_tiff_is_turned_upright_once(samples):
    content = tiff(np.rot90(samples), extratags=[(274, "H", 1, 6)])
    assert np.array_equal(decoded(content, TEN_BITS), as_rgb(samples // 4))


def test_the_first_decoder_keeps_its_mistakes_for_the_models_that_learned_them():
    def first_decoder(content):
        return read_pixels(content, Preprocessing(size=16))

    four_bands = tiff(np.zeros((8, 8, 4), np.uint8), photometric="rgb")
    assert (first_decoder(without_extra_samples_tag(four_bands)) == 255).all()
    assert (first_decoder(tiff(np.zeros((8, 8), np.uint16), photometric="miniswhite")) == 0).all()
    assert (first_decoder(png(np.full((8, 8, 3), 1023, np.uint16))) == 3).all()


def test_a_tiff_over_pillows_own_limit_is_read(monkeypatch):
    """Pillow refuses 179 megapixels. Lowering its limit spares this test that much memory."""
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    for compression in (None, "lzw"):
        assert np.array_equal(decoded(tiff(RGB, compression=compression)), RGB)


def test_the_pixel_limit_counts_bands_too(monkeypatch):
    monkeypatch.setenv("PIXKILN_MAX_PIXELS", str(GREY.size))
    with pytest.raises(ImageError, match=r"13 band\(s\) are over the limit"):
        decoded(DEEP_FILES["13 bands"][0], TEN_BITS)


def test_a_tiff_that_cannot_be_read_gets_its_true_reason(monkeypatch):
    with pytest.raises(ImageError, match="this kind of TIFF is not supported: 1 band"):
        decoded(tiff(GREY.astype(np.complex64)))
    with pytest.raises(ImageError, match="cut short"):
        decoded(planar(RGB_10)[:-9], TEN_BITS)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(ImageError, match="needs the packages tifffile"):
        decoded(DEEP_FILES["planar"][0], TEN_BITS)
    assert np.array_equal(decoded(DEEP_FILES["grey TIFF"][0], TEN_BITS), as_rgb(GREY))
    assert np.array_equal(decoded(encode(Image.fromarray(RGB), "TIFF")), RGB)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(DEEP_FILES)), st.integers(0, 260), st.binary(max_size=3))
def test_a_damaged_deep_file_raises_no_exception_but_image_error(kind, offset, patch):
    content, value_range, _ = DEEP_FILES[kind]
    damaged = content[:offset] + patch + content[offset + len(patch) :]
    preprocessing = Preprocessing(size=16, value_range=value_range, decoder_version=DECODER_VERSION)
    try:
        pixels = read_pixels(damaged, preprocessing)
    except ImageError:
        assert damaged != content
    else:
        assert pixels.shape == (16, 16, 3)
