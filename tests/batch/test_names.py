import os
from pathlib import PurePath

from hypothesis import given
from hypothesis import strategies as st

from mm_encoder_graphs.batch.names import is_reserved_name, name_hash, output_name

FRAGMENTS = ["a", "A", "é", "写" * 41, "x" * 122, "\udce9", "\udce8", ".safetensors", ".stale"]
component = st.lists(
    st.sampled_from([*FRAGMENTS, "failures.jsonl", ".tar", ".."]), min_size=1, max_size=3
)
paths = st.lists(component.map("".join), min_size=1, max_size=3).map(tuple)


def test_names_are_fixed():
    """Users' jobs resume across releases only while these stay as they are."""
    assert output_name(["a", "写真 1.PNG"]) == "a/写真 1.PNG.safetensors"
    assert output_name(["x" * 243]) == "x" * 243 + ".safetensors"
    assert output_name(["caf\udce9.png"]) == "caf_.png~507c1cbe909ea2a0.safetensors"
    assert output_name(["a", "train-0.parquet"]) == "a/train-0.encoded.parquet"
    assert output_name(["0.tar"]) == "0.tar.encoded.parquet"
    assert output_name(["._0.tar"]) == "._0.tar.safetensors"


@given(st.sets(paths, max_size=30))
def test_distinct_inputs_get_distinct_names_that_can_be_made(inputs):
    names = {PurePath(output_name(parts)) for parts in inputs}
    assert len(names) == len(inputs)
    for name in names:
        assert all(len(part.encode()) <= 255 for part in name.parts)
        assert not any(map(is_reserved_name, name.parts[:-1]))
        assert ".." not in name.parts
        assert names.isdisjoint(name.parents)


def test_names_that_a_file_system_may_confuse_have_one_name_hash():
    assert name_hash("Dir/CAFÉ.png") == name_hash("dir/cafe\u0301.PNG")
    assert name_hash("a.png") != name_hash("b.png")
    assert name_hash(os.fsdecode(b"\xe9")) != name_hash(os.fsdecode(b"\xe8"))
