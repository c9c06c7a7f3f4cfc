"""Reads ground truth from a COCO instances file. A field is checked only where it is used."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from aggregator.metrics.coco.instances import Shapes
from aggregator.metrics.coco.matching import Objects, own_area
from aggregator.metrics.definition import BadData
from aggregator.text_files import read_text
from writer.errors import InputError
from writer.format.arrays import Array
from writer.format.messages import some_of

# The bounds also keep out NaN and infinity.
_Coordinate: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e8, le=1e8)]
_Pixels: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Size: TypeAlias = tuple[_Pixels, _Pixels]
_Label: TypeAlias = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)]

_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x1f\x7f-\x9f]")


class _Image(msgspec.Struct, gc=False):
    id: int | str
    height: Any = None
    width: Any = None
    neg_category_ids: Any = None
    not_exhaustive_category_ids: Any = None


class _Category(msgspec.Struct, gc=False):
    id: _Label
    name: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: _Label
    bbox: Any = None
    area: Any = None
    iscrowd: Any = None
    ignore: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")  # most of the file, and boxes don't need it


class _Runs(msgspec.Struct, gc=False):
    size: _Size
    counts: str | list[_Pixels]


class _File(msgspec.Struct, gc=False):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


@dataclass(frozen=True)
class Annotations:
    """The contents of a COCO instances file.

    `images` is in order of id, and `by_image` holds each one's positions in `annotations`.
    `by_text` has each id under its text, so that "1" finds 1.
    """

    path: Path
    images: Mapping[int | str, _Image]
    annotations: Sequence[_Annotation]
    by_image: Mapping[int | str, list[int]]
    by_text: Mapping[str, int | str]
    class_names: Mapping[int, str]

    @cached_property
    def is_lvis(self) -> bool:
        return any(
            one.neg_category_ids is not None or one.not_exhaustive_category_ids is not None
            for one in self.images.values()
        )

    def own_ids(self, logged: Sequence[Any]) -> list[Any]:
        """The logged image ids as the file writes them. One that it lacks stays as it is."""
        return [self.by_text.get(str(one), one) for one in logged]

    def require_images(self, logged: Sequence[Any]) -> None:
        """Checks that each of the file's images was logged once, and no other.

        `logged` has an image id for each distinct index.
        """
        times = Counter(self.own_ids(logged))
        found = {
            "missing": [one for one in self.images if one not in times],
            "unexpected": [one for one in times if one not in self.images],
            "logged under several indices": [one for one, n in times.items() if n > 1],
        }
        if listed := [f"{what}: {some_of(ids)}" for what, ids in found.items() if ids]:
            raise BadData(
                f"the logged images differ from those in {self.path} ({'; '.join(listed)}). "
                "The index must be the file's image id, unless the dicts have an image_id."
            )

    def notes(self, truth: Objects) -> Iterator[str]:
        """Says what the file holds that COCO's rules pass over."""
        if any(one.ignore == 1 and not one.iscrowd for one in self.annotations):
            yield (
                f"Objects that {self.path.name} marks `ignore` count, as in pycocotools. To ignore "
                "them, set `iscrowd`."
            )
        if count := np.count_nonzero(~(np.isfinite(truth.area) & (truth.area >= 0))):
            yield (
                f"{self.path.name} has areas that are NaN, infinite or negative ({count:,}). As in "
                "pycocotools, an object with NaN counts at every size, and the others at none."
            )
        if truth.boxes is not None and (count := (truth.boxes[:, 2:] < 0).any(axis=1).sum()):
            yield (
                f"Boxes of negative width or height in {self.path.name} ({count:,}) match nothing, "
                "as in pycocotools."
            )

    def known_sizes(self, ids: Sequence[Any]) -> Array:
        """Each image's height and width, or NaN where the file has no usable one."""
        return np.array([_size_of(self.images[one]) or (np.nan, np.nan) for one in ids], np.float64)

    def sizes(self, ids: Sequence[Any]) -> Array:
        """Each image's height and width."""
        sizes = self.known_sizes(ids)
        if lacking := [ids[at] for at in np.flatnonzero(np.isnan(sizes[:, 0])).tolist()]:
            raise InputError(
                f"{self.path}: masks need each image's height and width, which these images "
                f"lack: {some_of(lacking)}."
            )
        return sizes.astype(np.int64)

    def objects(self, ids: Sequence[Any], shapes: Shapes) -> Objects:
        """The annotated objects of these images. One without an area gets its own."""
        positions = [at for one in ids for at in self.by_image[one]]
        chosen = [self.annotations[at] for at in positions]
        boxes = self._boxes(positions) if shapes == "boxes" else None
        masks = self._masks(positions) if shapes == "masks" else None
        area = np.array(self._field("area", float | None, positions), np.float64)
        if any(left_out := [one.area is None for one in chosen]):
            area = np.where(left_out, own_area(boxes, masks), area)
        return Objects(
            counts=np.array([len(self.by_image[one]) for one in ids], np.int64),
            labels=np.array([one.category_id for one in chosen], np.int64),
            area=area,
            crowd=np.array(self._field("iscrowd", int | bool | None, positions), bool),
            boxes=boxes,
            masks=masks,
        )

    def _field(self, name: str, kind: Any, positions: Sequence[int]) -> list[Any]:
        """Checks and converts one field of these annotations."""
        values = [getattr(self.annotations[at], name) for at in positions]
        try:
            return msgspec.convert(values, list[kind], strict=False)
        except msgspec.ValidationError as error:
            problem = re.sub(
                r"\$\[(\d+)\]",
                lambda n: f"$.annotations[{positions[int(n[1])]}].{name}",
                str(error),
            )
            problem = re.sub(r"`float` [<>]= \S+", "a finite coordinate", problem)
            raise InputError(f"{self.path} has an unusable {name}: {problem}.") from None

    def _boxes(self, positions: Sequence[int]) -> Array:
        box = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
        boxes = self._field("bbox", box | None, positions)
        if None in boxes:
            at = positions[boxes.index(None)]
            raise InputError(f"{self.path}: `$.annotations[{at}]` has no bbox.")
        return np.array(boxes, np.float64).reshape(-1, 4)

    def _masks(self, positions: Sequence[int]) -> list[Any]:
        decoder = msgspec.json.Decoder(list[list[_Coordinate]] | _Runs | None, strict=False)
        masks = []
        for at in positions:
            annotation = self.annotations[at]
            image = self.images[self.by_text[str(annotation.image_id)]]
            try:
                masks.append(_as_runs(decoder.decode(annotation.segmentation), image))
            except ValueError as error:
                raise InputError(
                    f"{self.path}: `$.annotations[{at}]` has no usable segmentation: {error}."
                ) from None
        return masks


def _size_of(image: _Image) -> tuple[int, int] | None:
    try:
        size = msgspec.convert((image.height, image.width), _Size, strict=False)
    except msgspec.ValidationError:
        return None
    return size if all(size) else None


def _as_runs(segmentation: list[list[_Coordinate]] | _Runs | None, image: _Image) -> Any:
    from hotcoco import mask

    size = _size_of(image) or (0, 0)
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
    file = _parse(path, read_text(path))
    ordered = sorted(file.images, key=lambda image: (isinstance(image.id, str), image.id))
    by_text = {str(image.id): image.id for image in ordered}
    images = {image.id: image for image in ordered if by_text[str(image.id)] == image.id}
    by_image: dict[int | str, list[int]] = {one: [] for one in images}
    names = {one.id: _name_of(one) for one in file.categories}
    for at, annotation in enumerate(file.annotations):
        # As in pycocotools, a file may be cut down by its lists of images and categories alone.
        image = by_text.get(str(annotation.image_id))
        if image is not None and annotation.category_id in names:
            by_image[image].append(at)
    return Annotations(path, images, file.annotations, by_image, by_text, names)


def _name_of(category: _Category) -> str:
    """A category's name as one printable line, since it becomes part of a metric's key."""
    name = _UNPRINTABLE.sub(" ", "" if category.name is None else str(category.name))
    return " ".join(name.split()) or str(category.id)


def _parse(path: Path, text: str) -> _File:
    # Not strict, since converters write 480.0 and "480" for 480.
    decode = msgspec.json.Decoder(_File, strict=False).decode
    try:
        try:
            return decode(text)
        except msgspec.DecodeError:
            # pycocotools reads with `json`, which is slower, but takes NaN and Infinity.
            plain = json.dumps(json.loads(text, parse_constant=str), ensure_ascii=False)
            return decode(plain.encode(errors="replace"))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: this is not valid JSON. {error}.") from None
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a COCO instances file (images, annotations, categories): {error}."
        ) from None
