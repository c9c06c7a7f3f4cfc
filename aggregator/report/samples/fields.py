"""Shows a logged value that no view draws, as short text or as a thumbnail."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from aggregator.report.samples.abridging import abridge, clipped, left_out
from aggregator.report.samples.images import as_image, photo_url
from aggregator.report.samples.numerals import exact
from writer.format.arrays import Array, regular_array, to_numpy, unwrap

_CHARACTERS = 1200
_ITEMS, _NESTED_ITEMS = 24, 4


def field_of(name: str, value: pa.Array, pixels: Array | None) -> dict[str, str]:
    """`value` is one row, and `pixels` are its image, if it is one."""
    if pixels is not None and (image := as_image(pixels)):
        return {"name": name, "image": photo_url(image)}
    return {"name": name, "text": clipped(_as_text(value, top=True), _CHARACTERS)}


def _as_text(value: pa.Array, *, top: bool = False) -> str:
    kind = value.type
    if value.null_count:
        return "None"
    if pa.types.is_floating(kind):
        return exact(to_numpy(value)[0])
    if pa.types.is_binary(kind):
        return f"{len(value[0].as_py()):,} bytes"
    if pa.types.is_struct(kind):
        pairs = zip(kind.names, value.flatten(), strict=True)
        parts = [f"{key}: {_as_text(one)}" for key, one in pairs if not one.null_count]
        return "\n".join(parts) if top else f"{{{', '.join(parts)}}}"
    return _list_as_text(value) if pa.types.is_list(kind) else str(value[0].as_py())


def _list_as_text(value: pa.Array) -> str:
    items, array = unwrap(value)[0], regular_array(value)
    if array is not None and array.ndim > 2 and array.size > 2 * _ITEMS:
        nans = np.count_nonzero(np.isnan(array))
        return f"{array.dtype} {list(array.shape[1:])}{f', {nans:,} NaN' if nans else ''}"
    is_flat = array is not None and array.ndim == 2
    broken = np.isnan(array[0]) if array is not None and is_flat else np.zeros(len(items), bool)
    most = _NESTED_ITEMS if items.type.num_fields else _ITEMS
    parts = [
        left_out(broken[at], "NaN") if isinstance(at, slice) else _as_text(items.slice(at, 1))
        for at in abridge(broken, whole=most, around=1, most=most // 3)
    ]
    return f"[{', '.join(parts)}]"
