"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
import transformers

import mm_encoder_graphs
from mm_encoder_graphs.adapters import MODEL_TYPES
from tests.support.docs import ROOT, code_blocks, write_example_files
from tests.support.media_jobs import encode
from tests.support.pipelines import save_pipeline
from tests.support.shards import write_shard

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# tests/trained runs the README's blocks against the hub, and tests/vllm those of the serving page.
NOT_RUN_HERE = ("README.md", "docs/serving.md", "docs/design.md")
RUNNABLE = [page for page in PAGES if code_blocks(page) and page not in NOT_RUN_HERE]


@pytest.mark.parametrize("page", PAGES)
def test_every_python_block_is_found(page):
    assert len(code_blocks(page)) == (ROOT / page).read_text("utf-8").count("```py")


@pytest.mark.parametrize("page", RUNNABLE)
def test_a_pages_examples_run_in_order(page, whole_checkpoint, tmp_path, monkeypatch, capsys):
    write_example_files(tmp_path, whole_checkpoint("qwen3_vl").folder)
    save_pipeline(tmp_path / "Qwen/Qwen-Image-Edit")
    monkeypatch.chdir(tmp_path)
    if page == "docs/datasets.md":
        assert (
            encode(whole_checkpoint("qwen3_vl").folder, write_shard(Path("train-0.parquet"), [0]))
            == 0
        )
    capsys.readouterr()
    names = {}
    for block in code_blocks(page):
        if "transformers_inputs(" in block and transformers.__version__.startswith("5.17."):
            with pytest.raises(RuntimeError, match=r"needs transformers 5\.18"):
                exec(block, names)
        else:
            exec(block, names)
    if "encoder" in names:
        names["encoder"].close()
    printed = capsys.readouterr().out
    for output in code_blocks(page, "text"):
        assert output in printed


def test_the_design_page_quotes_real_adapters():
    adapters = (ROOT / "mm_encoder_graphs/adapters").glob("*.py")
    source = {line for path in adapters for line in path.read_text("utf-8").splitlines()}
    quoted = {line for block in code_blocks("docs/design.md") for line in block.splitlines()}
    assert len(quoted) > 20
    assert quoted <= source


def test_every_export_is_documented():
    manual = " ".join((ROOT / page).read_text("utf-8") for page in PAGES)
    assert [name for name in mm_encoder_graphs.__all__ if f"`{name}" not in manual] == []


def anchors(path):
    prose = re.sub(r"^```.*?^```", "", path.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def local_links(path):
    """Returns (file, anchor) pairs. Either part may be empty."""
    return re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text("utf-8"))


def test_the_readme_links_to_every_page():
    assert {file for file, _ in local_links(ROOT / "README.md")} >= set(PAGES[1:])


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    path = ROOT / page
    for file, anchor in local_links(path):
        target = path.parent / file if file else path
        assert target.is_file(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_table_of_families_agrees_with_the_registry():
    text = (ROOT / "docs/checkpoints.md").read_text("utf-8")
    rows = text.split("## What works where")[1].split("\n\n")[2].splitlines()[2:]
    listed = {}
    for row in rows:
        _, types, *cells = (cell.strip() for cell in row.strip("|").split("|"))
        listed |= dict.fromkeys(re.findall(r"`(\w+)`", types), cells)
    assert listed.keys() == MODEL_TYPES.keys()
    for name, (videos, servers, results, _) in listed.items():
        record = MODEL_TYPES[name]
        assert (videos == "yes") == bool(record.processors.video_class), name
        assert servers.lower() == (", ".join(record.served_by) or "no"), name
        assert (results != "no") == record.takes_results, name
