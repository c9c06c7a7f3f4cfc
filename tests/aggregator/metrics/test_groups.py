from itertools import groupby

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from aggregator.metrics.groups import Groups

KEYS = [st.integers(0, 2), st.text("ab", max_size=1)]
KEYS.append(st.fixed_dictionaries({"0": KEYS[0], "1": KEYS[1]}))


@given(st.sampled_from(KEYS).flatmap(lambda keys: st.lists(keys, min_size=1)), st.data())
def test_groups_equal_groupby_and_a_group_drawn_twice_stays_two(keys, data):
    runs = [list(run) for _, run in groupby(keys)]
    groups = Groups.of_equal(pa.array(keys))
    assert groups.sizes.tolist() == list(map(len, runs))
    drawn = data.draw(st.lists(st.integers(0, len(runs) - 1), min_size=1))
    rows, resampled = groups.take(np.array(drawn))
    assert [keys[row] for row in rows] == [key for at in drawn for key in runs[at]]
    again = Groups.of_equal(pa.array(keys).take(rows), resampled)
    assert again.sizes.tolist() == [len(runs[at]) for at in drawn]
