"""A batch that looks like the last one skips most checks."""

import pytest
import torch

from tests.support.jobs import only_result
from writer import InputError, Writer


def test_batches_like_the_last_are_copied_and_others_still_checked(root):
    index, x = torch.arange(2), torch.zeros(2, 3)
    with Writer(root, size=9) as writer:
        for _ in range(3):
            writer.log(index, x=x)
            index += 2
            x += 1
        for changed in ({"x": x.double()}, {"x": x[:1]}, {"y": x}, {"x": x.to("meta")}):
            with pytest.raises(InputError):
                writer.log(index, **changed)
        writer.log(index, x=x.clone().requires_grad_())
        writer.log(index[:1] + 2, x=x[:1] + 1)
    assert [row[0] for row in only_result(root).to_pandas()["x"]] == [0, 0, 1, 1, 2, 2, 3, 3, 4]
