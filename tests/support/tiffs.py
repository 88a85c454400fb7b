"""TIFF files of any depth and layout."""

import io

import tifffile


def tiff(samples, **options):
    content = io.BytesIO()
    tifffile.imwrite(content, samples, metadata=None, **options)
    return content.getvalue()
