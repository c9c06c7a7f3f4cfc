from aggregator.files.export import SUBMISSIONS
from aggregator.metrics.tasks import PROFILES
from aggregator.planning.requests import parse_built_in
from aggregator.report.chart_data import CHARTS
from writer.format.tasks import TASKS


def test_each_task_has_a_profile_that_names_what_exists():
    assert PROFILES.keys() == TASKS.keys()
    for task, profile in PROFILES.items():
        charted = [CHARTS[kind][0] for kind in profile.charts]
        for name in filter(None, [*profile.by_sample, profile.by_class, *charted]):
            (request,) = parse_built_in(name)
            assert any(task in metric.tasks for metric in request.candidates), (task, name)
        assert profile.submission in (None, *SUBMISSIONS)
