"""Reads ground truth from a COCO instances file."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from aggregator.metrics.coco.instances import Shapes
from aggregator.metrics.coco.matching import Objects
from aggregator.metrics.definition import BadData
from aggregator.text_files import read_text
from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.messages import some_of

# The bounds also keep out NaN and infinity.
_Coordinate: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e8, le=1e8)]
_Extent: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e16)]
_Pixels: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Label: TypeAlias = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]

_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    height: _Pixels | None = None
    width: _Pixels | None = None


class _Category(msgspec.Struct, gc=False):
    id: _Label
    name: str | int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: _Label
    bbox: tuple[_Coordinate, _Coordinate, _Extent, _Extent] | None = None
    area: _Extent | None = None
    iscrowd: int | bool | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of the file, and boxes don't need it


class _Runs(msgspec.Struct, gc=False):
    size: tuple[_Pixels, _Pixels]
    counts: str | list[_Pixels]


class _File(msgspec.Struct, gc=False):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class Annotations:
    """The contents of a COCO instances file.

    `images` is in order of id, and `by_image` holds each one's positions in `annotations`.
    """

    path: Path
    images: Mapping[int | str, _Image]
    annotations: Sequence[_Annotation]
    by_image: Mapping[int | str, list[int]]
    class_names: Mapping[int, str]

    def require_images(self, logged: Sequence[Any]) -> None:
        """Checks that each of the file's images was logged once, and no other.

        `logged` has an image id for each distinct index.
        """
        times = Counter(logged)
        found = {
            "missing": [one for one in self.images if one not in times],
            "unexpected": [one for one in times if one not in self.images],
            "logged under several indices": [one for one, n in times.items() if n > 1],
        }
        if listed := [f"{what}: {some_of(ids)}" for what, ids in found.items() if ids]:
            quoted = set(map(str, found["missing"])) & set(map(str, found["unexpected"]))
            raise BadData(
                f"the logged images differ from those in {self.path} ({'; '.join(listed)}). "
                "The index must be the file's image id, unless the dicts have an image_id."
                + (" The ids are numbers in one and strings in the other." if quoted else "")
            )

    def sizes(self, ids: Sequence[Any]) -> Array:
        """Each image's height and width."""
        images = [self.images[one] for one in ids]
        if lacking := [image.id for image in images if not (image.height and image.width)]:
            raise InputError(
                f"{self.path}: masks need each image's height and width, which these images "
                f"lack: {some_of(lacking)}."
            )
        return np.array([(image.height, image.width) for image in images], np.int64)

    def objects(self, ids: Sequence[Any], shapes: Shapes) -> Objects:
        """The annotated objects of these images. An area that the file leaves out is NaN."""
        positions = [at for one in ids for at in self.by_image[one]]
        chosen = [self.annotations[at] for at in positions]
        return Objects(
            counts=np.array([len(self.by_image[one]) for one in ids], np.int64),
            labels=np.array([one.category_id for one in chosen], np.int64),
            area=np.array([one.area for one in chosen], np.float64),
            crowd=np.array([bool(one.iscrowd) for one in chosen], bool),
            boxes=self._boxes(positions) if shapes == "boxes" else None,
            masks=self._masks(positions) if shapes == "masks" else None,
        )

    def _boxes(self, positions: Sequence[int]) -> Array:
        boxes = [self.annotations[at].bbox for at in positions]
        if None in boxes:
            at = positions[boxes.index(None)]
            raise InputError(f"{self.path}: `$.annotations[{at}]` has no bbox.")
        return np.array(boxes, np.float64).reshape(-1, 4)

    def _masks(self, positions: Sequence[int]) -> list[Any]:
        decoder = msgspec.json.Decoder(list[list[_Coordinate]] | _Runs | None, strict=False)
        masks = []
        for at in positions:
            annotation = self.annotations[at]
            try:
                masks.append(
                    _as_runs(
                        decoder.decode(annotation.segmentation), self.images[annotation.image_id]
                    )
                )
            except ValueError as error:
                raise InputError(
                    f"{self.path}: `$.annotations[{at}]` has no usable segmentation: {error}."
                ) from None
        return masks


def _as_runs(segmentation: list[list[_Coordinate]] | _Runs | None, image: _Image) -> Any:
    from hotcoco import mask

    size = (image.height or 0, image.width or 0)
    if not segmentation:
        raise ValueError("it is absent or empty")
    if isinstance(segmentation, list):
        return mask.merge([mask.fr_poly(polygon, *size) for polygon in segmentation])
    if segmentation.size != size:
        raise ValueError(f"its size is {segmentation.size}, but its image's is {size}")
    runs = {"size": list(size), "counts": segmentation.counts}
    mask.area(runs)  # raises if the counts are damaged
    return runs


def read_annotations(path: Path) -> Annotations:
    """Reads and checks a COCO instances file.

    Raises `InputError`, naming the file and the cause.
    """
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return _read(path, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=2)
def _read(path: Path, changed_at: int, nbytes: int) -> Annotations:
    file = _parse(path, read_text(path).encode())
    ordered = sorted(file.images, key=lambda image: (isinstance(image.id, str), image.id))
    by_image: dict[int | str, list[int]] = {image.id: [] for image in ordered}
    names = {one.id: _name_of(one) for one in file.categories}
    as_text = set(map(str, by_image))
    for at, annotation in enumerate(file.annotations):
        # As in pycocotools, a file may be cut down by its lists of images and categories alone.
        if annotation.image_id in by_image:
            by_image[annotation.image_id] += [at] if annotation.category_id in names else []
        elif str(annotation.image_id) in as_text:
            raise InputError(
                f"{path}: `$.annotations[{at}]` has the image_id {annotation.image_id!r}, which is "
                "a number in one place and a string in another. Write it in one way."
            )
    return Annotations(path, {one.id: one for one in ordered}, file.annotations, by_image, names)


def _name_of(category: _Category) -> str:
    """A category's name as one printable line, since it becomes part of a metric's key."""
    name = _UNPRINTABLE.sub(" ", "" if category.name is None else str(category.name))
    return " ".join(name.split()) or str(category.id)


def _parse(path: Path, data: bytes) -> _File:
    try:
        # Not strict, since converters write 480.0 and "480" for 480.
        return msgspec.json.decode(data, type=_File, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{path} is not a COCO instances file (images, annotations, categories): {error}."
        ) from None
    except (msgspec.DecodeError, RecursionError) as error:
        byte = re.search(r"byte (\d+)", str(error))
        at = int(byte[1]) if byte else len(data)
        line, text = data.count(b"\n", 0, at) + 1, data[at : at + 20].decode(errors="ignore")
        near = f" at {text.split()[0]!r}" if text.split() else ""
        raise InputError(f"{path}, line {line}: this is not valid JSON{near}. {error}.") from None
