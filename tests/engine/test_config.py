import codecs
from itertools import count, repeat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_encoder_graphs import CaptureConfig, capture_sizes

PROFILES = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))


@pytest.mark.parametrize(
    ("n", "sizes"),
    [
        (1, [1]),
        (2, [1, 2]),
        (3, [1, 2, 3]),
        (8, [1, 2, 4, 8]),
        (17, [1, 2, 4, 8, 16, 17]),
        (32, [1, 2, 4, 8, 16, 24, 32]),
    ],
)
def test_capture_sizes(n, sizes):
    assert capture_sizes(n) == sizes


@pytest.mark.parametrize("n", [0, -1, 2.5, True])
def test_capture_sizes_needs_a_positive_integer(n):
    with pytest.raises(ValueError, match="positive integer"):
        capture_sizes(n)


@given(st.integers(1, 20000))
def test_every_ladder_ascends_and_ends_where_it_was_asked_to(top):
    for ladder in (CaptureConfig(max_tokens=top).budgets(), capture_sizes(top)):
        assert ladder == sorted(set(ladder))
        assert ladder[0] >= 1
        assert ladder[-1] == top


def test_the_default_ladder_pads_little():
    budgets, tokens = np.array(CaptureConfig().budgets()), np.arange(64, 5121)
    padding = budgets[np.searchsorted(budgets, tokens)] / tokens - 1
    assert len(budgets) <= 64
    assert np.average(padding, weights=1 / tokens) <= 0.05
    assert padding.max() <= 0.125


def test_budgets_for_one_image_size():
    assert CaptureConfig(item_tokens=324, max_items=9).budgets() == [324, 648, 1296, 2592, 2916]


def test_explicit_budgets_are_sorted_and_may_pass_the_default_maximum():
    assert CaptureConfig(token_budgets=[16384, 8, 8]).budgets() == [8, 16384]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "64"}, "max_tokens"),
        ({"max_items": -1}, "max_items"),
        ({"item_tokens": 0, "max_items": 2}, "item_tokens"),
        ({"item_tokens": 4}, "max_items"),
        ({"token_budgets": []}, "token_budgets"),
        ({"token_budgets": 64}, "token_budgets"),
        ({"token_budgets": [64, 0]}, "token_budgets"),
        ({"token_budgets": [64.5]}, "token_budgets"),
        (
            {"token_budgets": [64], "item_tokens": 4, "max_items": 2},
            "token_budgets and item_tokens",
        ),
        ({"token_budgets": [512], "max_tokens": 256}, "token_budgets .* max_tokens"),
        ({"item_tokens": 64, "max_items": 8, "max_tokens": 256}, "max_items .* max_tokens"),
        ({"recorder": "graph"}, "recorder"),
    ],
)
def test_bad_settings_name_their_field(settings, named):
    with pytest.raises(ValueError, match=named):
        CaptureConfig(**settings)


def test_the_shipped_profiles_load():
    budgets = {path.stem: CaptureConfig.from_file(path).budgets()[-1] for path in PROFILES}
    assert budgets == {"fixed-448": 8192, "latency": 2048, "tape": 1024, "throughput": 16384}


@pytest.mark.parametrize("path", PROFILES, ids=lambda path: path.stem)
def test_a_built_in_profile_is_found_by_name_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert CaptureConfig.from_file(path.stem) == CaptureConfig.from_file(path)


def test_a_file_shadows_a_built_in_profile_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("latency").write_text("max_tokens = 8")
    Path("throughput").mkdir()
    assert CaptureConfig.from_file("latency").max_tokens == 8
    assert CaptureConfig.from_file("throughput").budgets()[-1] == 16384


@pytest.mark.parametrize("name", ["latncy", "./latency", "configs/latency.toml", Path("latency")])
def test_a_missing_profile_lists_the_built_in_ones(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileNotFoundError, match=f"fixed-448, latency, tape, throughput.*'{name}'"):
        CaptureConfig.from_file(name)


@pytest.mark.parametrize(
    ("name", "error"), [("file/a.toml", NotADirectoryError), ("folder", IsADirectoryError)]
)
def test_a_profile_that_cannot_be_opened_keeps_its_true_cause(name, error, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    with pytest.raises(error):
        CaptureConfig.from_file(tmp_path / name)


def test_an_endless_profile_is_refused():
    with pytest.raises(ValueError, match="over the limit of 1,048,576"):
        CaptureConfig.from_file("/dev/zero")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_profiles_as_people_save_them(tmp_path, encoding, newline):
    text = "# réglages\n\ntoken_budgets = [64, 16]\n\nmax_items = 4".replace("\n", newline)
    (tmp_path / "é.toml").write_bytes(text.encode(encoding))
    assert CaptureConfig.from_file(tmp_path / "é.toml") == CaptureConfig([16, 64], max_items=4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_token = 64", "unknown key 'max_token'; did you mean 'max_tokens'"),
        (b"Token-Budgets = [64]", "did you mean 'token_budgets'"),
        (b"[capture]\nmax_tokens = 64", r"outside any \[table\]"),
        (b"max_tokens = ", "Invalid value"),
        (b"max_tokens = -3", "max_tokens must be a positive integer"),
        (codecs.BOM_UTF8 + b"\nrecorder = '\xe9'", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(tmp_path, content, message):
    (tmp_path / "profile.toml").write_bytes(content)
    with pytest.raises(ValueError, match=rf"profile\.toml: .*{message}"):
        CaptureConfig.from_file(tmp_path / "profile.toml")


TOKENS = "limit of 4,194,304"
OVER_A_LIMIT = [
    ({"max_tokens": 10**9}, f"max_tokens is 1,000,000,000, over the {TOKENS}"),
    ({"max_tokens": 2**22 + 1}, f"max_tokens .* {TOKENS}"),
    ({"token_budgets": [8, 10**9]}, f"token_budgets .* {TOKENS}"),
    ({"token_budgets": list(range(1, 100_001))}, "token_budgets is 100,000, .* limit of 8,192"),
    ({"item_tokens": 10**9, "max_items": 1}, f"item_tokens .* {TOKENS}"),
    ({"item_tokens": 4, "max_items": 10**7}, "max_items, with item_tokens, .* limit of 32,768"),
    ({"item_tokens": 1024, "max_items": 4097}, f"item_tokens × max_items .* {TOKENS}"),
    ({"max_tokens": 2**22, "max_items": 3}, f"max_tokens, rounded up by max_items, .* {TOKENS}"),
    ({"token_budgets": [2**22], "max_items": 3}, f"token_budgets, rounded up by .* {TOKENS}"),
]


@pytest.mark.parametrize(("settings", "message"), OVER_A_LIMIT)
def test_a_setting_over_its_limit_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        CaptureConfig(**settings)
    (tmp_path / "a.toml").write_text("".join(f"{k} = {v}\n" for k, v in settings.items()))
    with pytest.raises(ValueError, match=rf"a\.toml: .*{message}"):
        CaptureConfig.from_file(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("settings", "largest"),
    [
        ({"max_tokens": 2**22, "max_items": 8}, 2**22),
        ({"token_budgets": range(512, 2**22 + 1, 512)}, 2**22),
        ({"item_tokens": 128, "max_items": 32_768}, 2**22),
        ({"token_budgets": [64, 256] * 50_000}, 256),
        ({"max_items": 2**63}, 8192),
    ],
)
def test_settings_at_their_limits_are_taken(settings, largest):
    assert CaptureConfig(**settings).budgets()[-1] == largest


@pytest.mark.parametrize("endless", [count(1), repeat(64), range(1, 10**30)])
def test_endless_budgets_are_refused(endless):
    with pytest.raises(ValueError, match="token_budgets is over the limit of 8,192"):
        CaptureConfig(token_budgets=endless)


def test_a_number_too_long_to_print_is_still_refused_by_name():
    with pytest.raises(ValueError, match=f"max_tokens is over the {TOKENS}"):
        CaptureConfig(max_tokens=10**5000)


def test_capture_sizes_has_a_limit():
    with pytest.raises(ValueError, match=f"n is .* {TOKENS}"):
        capture_sizes(10**12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (2**20 + 1), "size in bytes .* limit of 1,048,576"),
        ("token_budgets = " + "[" * 100_000, "recursion|nested"),
        ("max_tokens = inf", "max_tokens must be a positive integer"),
        ("max_items = 1e308", "max_items must be a positive integer"),
    ],
    ids=["large", "deep", "inf", "1e308"],
)
def test_an_absurd_profile_is_refused(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"a\.toml: .*({message})"):
        CaptureConfig.from_file(tmp_path / "a.toml")


@pytest.mark.parametrize("max_tokens", [64, 8192])
def test_no_budget_may_exceed_max_tokens(max_tokens):
    with pytest.raises(ValueError, match=f"reaches 9000, above max_tokens = {max_tokens}"):
        CaptureConfig([9000], max_tokens=max_tokens)
