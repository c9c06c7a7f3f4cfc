"""An evaluation that is stopped, refused after a change, finished and reused, on any root."""

import pytest

from tests.support.jobs import only_result
from writer import InputError, Writer

SIZE, FAILED = 48, [5, 17, 40]


def answer(root, resume, predict, batches=None, **options):
    """Returns the ids that were done anew."""
    new = []
    with Writer(root, size=SIZE, resume=resume, metrics="exact_match", **options) as writer:
        done = set(writer.done)
        for number, ids in enumerate(writer.remaining(range(SIZE), batch_size=8), 1):
            writer.log(ids, pred=list(map(predict, ids)), target=list(map(str, ids)))
            new += [one for one in ids if one not in done]
            if number == batches:
                break
    return sorted(new)


def check_resuming(root):
    def failing(one):
        return None if one in FAILED else str(one)

    first = answer(root, "v1", failing, batches=3)
    with pytest.raises(InputError, match="has changed"):
        answer(root, "v1", lambda one: "another")
    rest = answer(root, "v1", failing)
    assert (len(first), sorted(first + rest)) == (24, list(range(SIZE)))
    assert answer(root, "v2", str, reuse="v1") == FAILED
    result = only_result(root)
    assert (result.samples, result.coverage) == (SIZE, "verified")
    assert result.metrics == {"exact_match": 1.0}
