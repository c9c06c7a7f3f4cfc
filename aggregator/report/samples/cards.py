"""Shows each logged field of some samples as short text or as a thumbnail."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np
import pyarrow as pa

from aggregator.analysis.rescore import Rescorer
from aggregator.metrics.definition import Context
from aggregator.settings import Settings
from writer.format.arrays import Array, regular_array
from writer.format.columns import CLASS_SCORES, INDEX, OUTPUTS, PRED, TARGET, head_of, leaf_of

_CHARACTERS = 1200
_ITEMS = 12
_THUMBNAIL = (112, 112)
_IMAGE_WORDS = ("image", "img", "thumbnail", "pixel_values")


def render_samples(
    rescorer: Rescorer,
    settings: Settings,
    positions: Array,
    measure: str | None = None,
    values: Array | None = None,
) -> dict[str, Any]:
    """Builds what `sampleCards` draws. `values` are the samples' own, by `measure`."""
    # The target goes beside the prediction.
    first = (*OUTPUTS, TARGET)
    names = sorted(rescorer.layout.columns, key=lambda n: (*first, n).index(n))
    setup = settings.config.section(rescorer.result.name).setup
    fields = []
    for chunk in rescorer.read(names, positions):
        for row in range(len(chunk[INDEX])):
            fields.append(
                [
                    _show(
                        name,
                        chunk[name].slice(row, 1),
                        setup.context(None, head_of(name), {}),
                    )
                    for name in names
                ]
            )
    own = [None] * len(positions) if values is None else values.tolist()
    ranks = rescorer.evaluation.ranks_of(rescorer.kept[positions]).tolist()
    rows = zip(rescorer.ids(positions), ranks, own, fields, strict=True)
    return {
        "measure": measure,
        "columns": names,
        "rows": [{"id": str(i), "rank": r, "value": v, "fields": f} for i, r, v, f in rows],
    }


def _show(name: str, value: pa.Array, context: Context) -> dict[str, str]:
    array, last = regular_array(value), leaf_of(name)
    if pa.types.is_binary(value.type) or any(word in last.lower() for word in _IMAGE_WORDS):
        source = value[0].as_py() if array is None else array[0]
        if image := _thumbnail(source):
            return {"image": image}
    if array is not None and array.ndim == 2 and last in CLASS_SCORES:
        best = np.argsort(-array[0], kind="stable")[:3].tolist()
        return {"text": "\n".join(f"{context.class_name(c)}: {array[0][c]:.3g}" for c in best)}
    if (
        array is not None
        and array.ndim == 1
        and array.dtype.kind in "iu"
        and last in (PRED, TARGET)
    ):
        return {"text": context.class_name(int(array[0]))}
    if array is not None and array.ndim > 2 and array.size > 4 * _ITEMS:
        return {"text": f"{array.dtype} {list(array.shape[1:])}"}
    text = _as_text(value[0].as_py(), top=True)
    return {"text": text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"}


def _as_text(value: Any, *, top: bool = False) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, dict):
        parts = [f"{key}: {_as_text(one)}" for key, one in value.items() if one is not None]
        return "\n".join(parts) if top else f"{{{', '.join(parts)}}}"
    if isinstance(value, list):
        shown = _ITEMS if not value or isinstance(value[0], int | float | str) else _ITEMS // 3
        more = [f"… {len(value) - shown:,} more"] if len(value) > shown else []
        return f"[{', '.join([*map(_as_text, value[:shown]), *more])}]"
    return "" if value is None else str(value)


def _thumbnail(source: Any) -> str | None:
    """Makes a data URL from PNG or JPEG bytes, or from [H, W], [C, H, W] or [H, W, C] pixels."""
    from PIL import Image

    try:
        if isinstance(source, bytes):
            image: Image.Image = Image.open(io.BytesIO(source), formats=("PNG", "JPEG"))
        elif isinstance(source, np.ndarray) and source.ndim in (2, 3) and source.size:
            image = Image.fromarray(_as_pixels(source))
        else:
            return None
        image.thumbnail(_THUMBNAIL)
        encoded = io.BytesIO()
        image.convert("RGB").save(encoded, "PNG" if max(image.size) <= 64 else "JPEG", quality=80)
    except (OSError, ValueError, TypeError, Image.DecompressionBombError):
        return None
    kind = "png" if max(image.size) <= 64 else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def _as_pixels(array: Array) -> Array:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4):
        array = np.moveaxis(array, 0, -1)
    array = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
    return np.asarray(255 * (values - values.min()) / (np.ptp(values) or 1), np.uint8)
