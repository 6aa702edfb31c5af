import os
from contextlib import closing
from pathlib import Path

import pytest

from mm_encoder_graphs.batch.inputs import Input, RankInputs, find_inputs
from mm_encoder_graphs.batch.ranks import Rank


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/x", "a/sub/y", "b/x"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def groups(inputs, rank=None, shards=False):
    with closing(RankInputs(inputs, rank or Rank())) as rank_inputs:
        found = [list(items) for items in rank_inputs.groups(shards)]
        assert rank_inputs.count(shards) == sum(map(len, found))
        return found


def names(*arguments, listed=None, out="out"):
    if listed is not None:
        Path("list").write_text("\n".join(listed))
    inputs = find_inputs(arguments, ["list"] if listed else [], out)
    return [item.name.removesuffix(".safetensors") for items in groups(inputs) for item in items]


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (["a/x"], ["x"]),
        (["a"], ["sub/y", "x"]),
        (["./a/"], ["sub/y", "x"]),
        (["a/sub/.."], ["sub/y", "x"]),
        (["a", "b"], ["a/sub/y", "a/x", "b/x"]),
        (["a/x", "b/x"], ["a/x", "b/x"]),
        (["a", "a/x", "a/sub", "a"], ["sub/y", "x"]),
        (["a/x", "b/missing"], ["a/x", "b/missing"]),
    ],
)
def test_arguments_are_named_from_their_common_folder(tmp_path, arguments, wanted):
    assert names(*arguments) == wanted
    assert names(*(f"{tmp_path}/{argument}" for argument in reversed(arguments))) == wanted


def test_list_entries_keep_their_names_whatever_else_is_listed(tmp_path):
    assert names(listed=["a/x"]) == ["a/x"]
    assert names(listed=["./a/x", "b", "a//x", "gone"]) == ["a/x", "b/x", "gone"]
    whole = [f"{tmp_path}/a/x"[1:]]
    assert names(listed=[f"{tmp_path}/a/x"]) == whole
    assert names(listed=[f"../{tmp_path.name}/a/x"]) == whole


def test_links_are_followed_but_not_in_cycles():
    for link, target in {"up": "..", "here": ".", "self": "self", "b": "../b"}.items():
        Path("a", link).symlink_to(target)
    Path("b/back").symlink_to("../a")
    assert names("a") == ["b/back", "b/x", "here", "self", "sub/y", "up", "x"]


@pytest.mark.parametrize("out", ["a", "a/sub", "."])
def test_the_jobs_own_files_are_no_inputs(out):
    for name in ("x.safetensors", "x.stale", "failures.jsonl", "skipped.rank-3.jsonl"):
        Path("a/sub", name).touch()
    assert names("a", out=out) == ["sub/y", "x"]


def test_a_folder_that_cannot_be_listed_is_kept_to_be_reported(monkeypatch):
    scandir = os.scandir

    def refusing(path):
        if path.endswith("sub"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    [[folder, file]] = groups(find_inputs(["a"], [], "out"))
    assert (folder.problem, file.problem) == ("the folder cannot be listed (Permission denied)", "")


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_ranks_split_the_inputs_and_put_colliding_names_in_separate_groups(ranks):
    inputs = [Input(f"/{n}", n, False) for i in range(200) for n in (f"a{i}", f"A{i}")]
    inputs.append(Input("/", "exists", False))
    by_rank = [groups(inputs, Rank(number, ranks)) for number in range(ranks)]
    assigned = [item for rank_groups in by_rank for group in rank_groups for item in group]
    assert sorted(item._replace(has_rival=False) for item in assigned) == sorted(inputs)
    for first, second in by_rank:
        assert len(second) > 100 / ranks
        assert [{item.has_rival for item in group} for group in (first, second)] == [
            {False},
            {True},
        ]
        assert {item.name.lower() for item in second} == {i.name for i in first} - {"exists"}


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (["a/*"], ["sub/y", "x"]),
        (["*/x"], ["a/x", "b/x"]),
        (["a*/x"], ["a/x"]),
        (["a/**/y"], ["sub/y"]),
        (["a/s*", "b"], ["a/sub/y", "b/x"]),
        (["a/x", "a/*.png"], ["*.png", "x"]),
    ],
)
def test_a_glob_is_named_from_the_folder_before_its_first_wildcard(arguments, wanted):
    assert names(*arguments) == wanted


def test_an_existing_name_is_never_a_pattern():
    for name in ("c[12]/x[12]", "c[12]/x1", "c1/x1"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert names("c[12]/x[12]") == ["x[12]"]
    assert names("c[12]/x*") == ["x1", "x[12]"]


@pytest.mark.parametrize(("shards", "ranks"), [(8, 8), (9, 4), (2, 3)])
def test_numbered_shards_are_dealt_evenly_whatever_else_a_rank_sees(shards, ranks):
    for number in range(shards):
        Path(f"a/{number}.tar").touch()
    Path("a/0.tar.encoded.parquet").touch()
    inputs, by_rank = list(find_inputs(["a"], [], "out")), []
    for number in range(ranks):
        late = [Input("/late", f"{n}-late.encoded.parquet", False) for n in range(number)]
        found = groups(late + inputs, Rank(number, ranks), shards=True)
        by_rank.append([item.name for group in found for item in group if item not in late])
    assert sorted(name for each in by_rank for name in each) == [
        f"{number}.tar.encoded.parquet" for number in range(shards)
    ]
    assert max(map(len, by_rank)) - min(map(len, by_rank)) <= 1
