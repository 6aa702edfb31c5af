from contextlib import closing

from mm_encoder_graphs.batch.folder import OutputFolder
from mm_encoder_graphs.batch.ranks import Rank
from tests.support.media_files import files_under


def test_a_rank_clears_only_the_leftovers_that_fall_to_it(tmp_path):
    for rank in range(4):
        (tmp_path / f".partial-{rank}-{'0' * 16}").mkdir()
        (tmp_path / f".partial-{rank}-{'0' * 16}" / "half").touch()
        (tmp_path / f"failures.rank-{rank}.jsonl").touch()
    (tmp_path / "failures.jsonl").touch()
    (tmp_path / "notes.partial").touch()
    with closing(OutputFolder(tmp_path, Rank(0, 2))) as folder:
        folder.clear_leftovers()
    assert files_under(tmp_path) == [
        *(f".partial-{rank}-{'0' * 16}/half" for rank in (1, 3)),
        *(f"failures.rank-{rank}.jsonl" for rank in (1, 3)),
        "notes.partial",
    ]


def test_the_scratch_folder_of_a_live_job_is_left_alone(tmp_path):
    with closing(OutputFolder(tmp_path, Rank())):
        [scratch] = tmp_path.iterdir()
        with closing(OutputFolder(tmp_path, Rank())) as second:
            second.clear_leftovers()
        assert list(tmp_path.iterdir()) == [scratch]
    assert not list(tmp_path.iterdir())
