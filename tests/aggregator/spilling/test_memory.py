import pytest

from aggregator import aggregate
from aggregator.spilling.memory import Memory, group_limits
from tests.support.processes import cli


@pytest.mark.parametrize(
    ("size", "limit"),
    [
        ("2GiB", 2 << 30),
        (" 1.5 gib ", 3 << 29),
        ("2G", 2 << 30),
        ("512Mi", 512 << 20),
        ("500MB", 500_000_000),
        ("4096", 4096),
        (2e9, 2_000_000_000),
        (None, None),
    ],
)
def test_sizes(size, limit):
    assert Memory.parse(size).limit == limit


@pytest.mark.parametrize("size", ["", "lots", "-1G", "8", 0, True, "2,5GB", float("nan"), "50%"])
def test_a_bad_size_is_refused(root, size):
    with pytest.raises(ValueError, match="memory= must be a size such as 2GiB"):
        aggregate(root, memory=size)


def test_the_command_names_its_flag(root):
    done = cli("run", root, "--memory", "8")
    assert (done.returncode, "--memory must be a size" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("membership", "files", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "700\n"}, [700]),
        ("0::/the/hosts/path", {"memory.max": "900", "memory.high": "800"}, [900, 800]),
        ("3:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "600"}, [600]),
        ("0::/", {}, []),
    ],
)
def test_the_limits_of_control_groups(tmp_path, membership, files, limits):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(group_limits(tmp_path / "cgroup", tmp_path)) == limits
