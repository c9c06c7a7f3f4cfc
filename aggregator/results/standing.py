"""Says what other jobs have done at an attempt's step, which may change after it is scored."""

from __future__ import annotations

from aggregator.directory.discovery import Attempt
from writer.format import paths
from writer.format.messages import name_ranks, some_of


def explain_standing(attempt: Attempt) -> str:
    """The newest attempt's note, which is empty if no other job has been here."""
    said = []
    if attempt.tied_with:
        said.append(
            f"This attempt ties with {some_of(attempt.tied_with)} for newest, so separate "
            "jobs are sharing this root. Give each job its own root."
        )
    for name, subject in reversed(list(attempt.replaces.items())):
        if attempt.subject and (whose := attempt.subject.other_job(subject)):
            said.append(
                f"This is shown in place of the attempt {name!r} of {whose}. Give each job a root "
                "or name of its own."
            )
            break
    refused = paths.ranks_with("refused", attempt.files)
    if refused and len(refused) < len(paths.ranks_with("marker", attempt.files)):
        said.append(
            f"A later process was refused {name_ranks(refused)}. If its peers wrote any of the "
            "other ranks, this is a mix of two runs. Give each rerun a new attempt=."
        )
    return " ".join(said)
