"""Checks the file that `-o` names, so that a slip of the hand overwrites nothing of value."""

from __future__ import annotations

import os
import secrets
from collections.abc import Sequence

from aggregator.shards.files import is_our_file
from writer.errors import InputError
from writer.format import paths
from writer.format.records import read_if_valid
from writer.format.result import Published
from writer.storage.folder import Folder


def output_file(output: str, endings: Sequence[str]) -> Folder:
    """Checks that `output` may be written and can be, before the work of making it.

    Raises `InputError` for a name with none of the `endings`, and for an evaluation's own file.
    """
    if os.path.isdir(os.path.expanduser(output)) or output.endswith("/") or not output:
        raise InputError(f"-o {output} is a folder. Name a file, such as output{endings[0]}.")
    if os.path.splitext(output)[1].lower() not in endings:
        listed = " or ".join(filter(None, [", ".join(endings[:-1]), endings[-1]]))
        raise InputError(
            f"-o {output} is no kind of file that this command writes. End it in {listed}."
        )
    target = Folder.at(output)
    trial = f".gatherless-{secrets.token_hex(4)}.tmp"
    try:
        if own := next(filter(_belongs_to_evaluation, _places_of(target)), None):
            raise InputError(
                f"-o {output} would take the place of {own.path}, which is one of an "
                "evaluation's own files. Name a file outside the evaluation's folder."
            )
        with target.parent.replace(trial):
            pass
        target.parent.delete(trial)
    except OSError as error:
        why = "a file is in its way" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f"Cannot write -o {output}: {why or error}. Name a file in a folder you can write to."
        ) from None
    return target


def _places_of(file: Folder) -> list[Folder]:
    """Gives where a file really is and, if it is a link, what it leads to."""
    if file.is_in_bucket:
        return [file]
    return [
        Folder.at(os.path.realpath(file.parent.path)) / file.name,
        Folder.at(os.path.realpath(file.path)),
    ]


def _belongs_to_evaluation(file: Folder) -> bool:
    """A name such as `predictions.parquet` is the user's, unless it lies among a result's files."""
    folder = file.parent
    if folder.name == paths.NOTICES or file.name == paths.LATEST:
        return True
    if inside := [
        one
        for one in (folder.parent, folder.parent.parent, folder.parent.parent.parent)
        if paths.is_resumable(one.name)
    ]:
        folder = inside[0]
    elif folder.name == paths.VERDICTS:
        folder = folder.parent
    elif not is_our_file(file.name.lower()):  # some file systems ignore case
        return False
    if paths.is_attempt(folder.list().files):
        return True
    # With --output, the results are in a folder that has no attempt's records.
    published = read_if_valid(folder, paths.METRICS, Published)
    return bool(published and published.markers_digest)
