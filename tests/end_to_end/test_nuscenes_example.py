import pytest

from examples import nuscenes_cars
from tests.support import nuscenes_devkit
from tests.support.jobs import only_result
from tests.support.processes import torchrun

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    roots = {ranks: tmp_path_factory.mktemp("cars") for ranks in (1, 4)}
    return {
        ranks: (torchrun(ranks, nuscenes_cars.__file__, root).stdout, only_result(root))
        for ranks, root in roots.items()
    }


def printed_figures(stdout):
    return [float(line.split()[-1]) for line in stdout.splitlines() if line.startswith("car AP")]


def test_one_rank_and_four_give_the_same_bits(jobs):
    (printed, alone), (printed_by_four, four) = jobs[1], jobs[4]
    assert (four.world_size, four.samples, four.duplicates) == (4, nuscenes_cars.SCENES, 3)
    assert four.metrics == alone.metrics
    figures = printed_figures(printed)
    assert figures == printed_figures(printed_by_four)
    assert len(figures) == 4
    assert 0 < figures[0] < figures[1] < figures[2] <= figures[3] < 1


def test_the_printed_figures_are_the_devkits(jobs, tmp_path):
    scenes = nuscenes_cars.Scenes()
    columns = nuscenes_cars.collate([scenes[number] for number in range(len(scenes))])
    (expected,) = nuscenes_devkit.score(tmp_path, [(columns.pop("token"), columns)])
    wanted = [expected[f"nuscenes_ap/car/{metres}"] for metres in (0.5, 1, 2, 4)]
    assert printed_figures(jobs[4][0]) == pytest.approx(wanted, abs=1e-9)
