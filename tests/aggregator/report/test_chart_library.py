from aggregator.report import chart_library


def test_it_is_bundled_again_only_if_the_kept_one_is_damaged_or_cannot_be_kept(
    tmp_path, monkeypatch
):
    scripts = iter([b"one\n", b"two", b"three", b"four"])
    monkeypatch.setattr(chart_library, "_bundle", lambda: next(scripts))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [chart_library._kept_or_bundled() for _ in range(2)] == [b"one\n"] * 2
    (kept,) = tmp_path.glob("gatherless/vega-*")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert [chart_library._kept_or_bundled() for _ in range(2)] == [b"two"] * 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))
    assert [chart_library._kept_or_bundled() for _ in range(2)] == [b"three", b"four"]
