import pytest

from tests.support.bench import made_up_results, stored_run


@pytest.fixture
def draw():
    pytest.importorskip("matplotlib")
    from mm_encoder_graphs.bench.plot import draw

    return draw


def test_each_bar_is_a_share_of_the_roofline_with_its_time(draw):
    results = made_up_results(
        image_64={"floor": 1, "ours": 2, "graph": 4}, video={"floor": 100, "graph": 500}
    )
    (axes,) = draw(results).axes
    bars = {group.get_label(): [bar.get_width() for bar in group] for group in axes.containers}
    assert bars == {"ours": [0.5], "graph": [0.25, 0.2]}
    assert [text.get_text() for text in axes.texts] == ["2.00 ms", "4.00 ms", "500 ms"]


def test_a_stored_run_is_drawn(draw):
    (axes,) = draw(stored_run()).axes
    assert [group.get_label() for group in axes.containers] == ["ours", "transformers", "graph"]
    assert [text.get_text() for text in axes.texts] == ["16.25 ms", "50.79 ms", "30.83 ms"]
