"""The rules of docs/design.md that a program can check."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1] / "mm_encoder_graphs"
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in sorted(ROOT.rglob("*.py"))}
# Each part imports only from itself and from those before it.
ORDER = [
    "errors",
    "atomic_write",
    "identity",
    "output",
    "kernels",
    "tower",
    "adapters",
    "media",
    "checkpoint",
    "tuning_tables",
    "engine",
    "encoder",
    "batch",
    "integrations",
    "bench",
    "cli",
    "__main__",
    "__init__",
]


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def nodes(kind):
    for path, tree in SOURCES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_run_one_way_and_take_no_private_name():
    imports = [(path, node) for path, node in nodes(ast.ImportFrom) if node.level]
    assert len(imports) > 100
    for path, node in imports:
        assert not any(is_private(alias.name) for alias in node.names), path
        modules = [node.module] if node.module else [alias.name for alias in node.names]
        for module in set(modules) - {"__version__"}:
            imported = path.parents[node.level - 1].joinpath(*module.split("."))
            assert ORDER.index(part_of(imported)) <= ORDER.index(part_of(path)), (path, imported)


def test_the_package_imports_itself_only_by_relative_imports():
    """An absolute import would escape the test above."""
    imported = [(path, node.module) for path, node in nodes(ast.ImportFrom) if not node.level]
    imported += [(path, alias.name) for path, node in nodes(ast.Import) for alias in node.names]
    assert [(path, name) for path, name in imported if name.split(".")[0] == ROOT.name] == []


def test_no_file_reaches_for_a_private_member_of_ours():
    def is_own(node):
        return ast.unparse(node.value) in ("self", "cls", "super()")

    members = [(path, node) for path, node in nodes(ast.Attribute) if is_private(node.attr)]
    ours = {node.attr for _, node in members if is_own(node)}
    ours -= {"_modules", "_parameters", "_replace"}  # of torch's modules, and of named tuples
    assert [
        (p.name, node.attr) for p, node in members if node.attr in ours and not is_own(node)
    ] == []


def test_no_class_skips_its_parents_constructor():
    constructors = {
        node.name: ast.unparse(member)
        for _, node in nodes(ast.ClassDef)
        for member in node.body
        if getattr(member, "name", "") == "__init__" and {*map(ast.unparse, node.bases)} - {"ABC"}
    }
    assert "GraphedTower" in constructors
    assert [name for name, text in constructors.items() if "super().__init__(" not in text] == []
