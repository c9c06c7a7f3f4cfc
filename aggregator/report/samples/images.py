"""Reads logged images, and encodes pictures within a number of bytes."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from aggregator.report.samples.sample import Sample
from writer.format.arrays import Array, regular_array
from writer.format.columns import leaf_of

if TYPE_CHECKING:
    from PIL.Image import Image

SIDE = 512
_THUMBNAIL_SIDE, _LOSSLESS_SIDE = 256, 64
_MOST_BYTES = 32_000
_IMAGE_WORDS = ("image", "img", "thumbnail", "pixel_values")
_CHANNELS = (1, 3, 4)
# 8-bit pixels that all lie below this look black, and are more likely labels than a photograph.
_DARK = 32
_FLATTENED = 256 // _DARK


def read_pixels(name: str, value: pa.Array) -> Array | None:
    """Reads one row's PNG or JPEG bytes, or its tensor if the column is named like an image."""
    if pa.types.is_binary(value.type):
        return _decode(value[0].as_py() or b"")
    if not any(word in leaf_of(name).lower() for word in _IMAGE_WORDS):
        return None
    array = regular_array(value)
    return array[0] if array is not None and array.ndim > 2 and array.size else None


def _decode(encoded: bytes) -> Array | None:
    from PIL import Image

    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=("PNG", "JPEG"))
        if not image.mode.startswith("I"):  # converting would clip 16 bits to white
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return np.asarray(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def as_image(pixels: Array) -> Image | None:
    """Makes [H, W], [C, H, W] or [H, W, C] numbers of any range visible."""
    from PIL import Image

    while pixels.ndim > 3 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and len(pixels) in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, -1)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[-1] not in _CHANNELS:
        return None
    colours = _as_bytes(pixels[..., :3])
    image = Image.fromarray(colours[..., 0] if colours.shape[-1] == 1 else colours).convert("RGB")
    if pixels.shape[-1] < 4 or (alpha := pixels[..., 3]).min() == alpha.max():
        return image
    # Black and white both show on grey squares.
    rows, columns = (np.arange(size) // max(1, max(alpha.shape) // 16) for size in alpha.shape)
    squares = np.where((rows[:, None] + columns) % 2, 120, 150).astype(np.uint8)
    opacity = Image.fromarray(_as_bytes(alpha))
    return Image.composite(image, Image.fromarray(squares).convert("RGB"), opacity)


def _as_bytes(values: Array) -> Array:
    if values.dtype == np.uint8 and values.max() >= _DARK:
        return values
    low, high = _range_of(values[np.isfinite(values)].astype(np.float64))
    return stretched(values, low if low < high else 0, high)


def _range_of(values: Array) -> tuple[float, float]:
    """Leaves out a few extreme pixels, such as hot ones, if they would flatten all the others."""
    if not values.size:
        return 0, 0
    least, low, high, most = np.quantile(values, [0, 0.005, 0.995, 1], method="nearest").tolist()
    return (low, high) if 0 < (high - low) * _FLATTENED < most - least else (least, most)


def stretched(values: Array, low: float, high: float) -> Array:
    """Maps `low` to 0 and `high` to 255. NaN becomes 0."""
    with np.errstate(all="ignore"):
        shares = (values.astype(np.float64) - low) / (high - low or 1)
    return np.asarray(np.rint(255 * np.nan_to_num(shares).clip(0, 1)), np.uint8)


def size_within(width: int, height: int, side: int) -> tuple[int, int]:
    scale = min(1, side / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def data_url(draw: Callable[[int], Image], side: int = SIDE, kind: str = "png") -> str:
    """Encodes `draw(side)`, with a shorter side if that takes too many bytes."""
    while True:
        encoded = io.BytesIO()
        draw(side).save(encoded, kind, quality=80)
        if encoded.tell() <= _MOST_BYTES:
            return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
        side = side * 3 // 4


def photo_url(image: Image, side: int = _THUMBNAIL_SIDE) -> str:
    kind = "png" if max(image.size) <= _LOSSLESS_SIDE else "jpeg"
    return data_url(lambda n: image.resize(size_within(*image.size, n), reducing_gap=2), side, kind)


def backdrop(sample: Sample, image: Image | None, width: float, height: float) -> str | None:
    """Encodes the sample's image to lie under a drawing, unless their proportions differ."""
    if not (sample.image and image) or abs(image.width * height / image.height / width - 1) > 0.05:
        return None
    sample.used.add(sample.image[0])
    return photo_url(image, SIDE)


def subsampled(plane: Array, side: int) -> Array:
    """Keeps evenly spaced pixels, since labels cannot be averaged."""
    height, width = plane.shape
    columns, rows = (
        ((np.arange(new) + 0.5) * old / new).astype(np.int64)
        for new, old in zip(size_within(width, height, side), (width, height), strict=True)
    )
    return np.asarray(plane[rows][:, columns])


def pooled(plane: Array, side: int, combine: np.ufunc, dtype: type) -> Array:
    """Combines the pixels that fall into each pixel of a smaller picture, so that none is lost."""
    height, width = plane.shape
    for axis, new in zip((1, 0), size_within(width, height, side), strict=True):
        plane = combine.reduceat(plane, np.arange(new) * plane.shape[axis] // new, axis, dtype)
    return plane


def paletted(indices: Array, colours: Array) -> Image:
    """Makes a picture from positions in `colours`, whose rows are red, green, blue and alpha."""
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(indices, np.uint8))
    image.putpalette(np.asarray(colours, np.uint8).tobytes(), "RGBA")
    return image
