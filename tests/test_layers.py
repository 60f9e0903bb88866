import ast
import graphlib
import pkgutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import thinwire

ROOT = Path(__file__).parents[1]
LAYERS = [
    "cli",
    "flows",
    "factoring",
    "firmware",
    "infra",
    "edge",
    "transport",
    "runtime",
    "recordings",
    "bundle",
    "operators",
]
MOST_FILES = 15
TRAINING_LIBRARIES = {
    "catboost",
    "jax",
    "lightgbm",
    "optax",
    "skl2onnx",
    "sklearn",
    "skops",
    "xgboost",
}
INPUT_OUTPUT_AND_CLOCKS = {"bytewax", "kafka", "paho", "socket", "sqlite3", "subprocess", "time"}


def imports(layer):
    """Yield the place and the dotted parts of every import, those inside functions too."""
    paths = sorted((ROOT / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                place = f"{path.relative_to(ROOT)}:{node.lineno}"
                assert not getattr(node, "level", 0), f"{place}: a relative import"
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((place, (package + alias.name).split(".")) for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_below_it(layer):
    allowed = LAYERS[LAYERS.index(layer) :]
    assert not [
        place
        for place, (top, *rest) in imports(layer)
        if top in (*LAYERS, "tests", "benchmarks") or (top == "thinwire" and rest[0] not in allowed)
    ]


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "factoring"])
def test_only_factoring_knows_the_training_libraries(layer):
    assert not [place for place, parts in imports(layer) if parts[0] in TRAINING_LIBRARIES]


def test_operators_touch_no_network_store_or_clock():
    assert not [p for p, parts in imports("operators") if parts[0] in INPUT_OUTPUT_AND_CLOCKS]


@pytest.mark.parametrize("layer", LAYERS)
def test_importing_a_package_runs_nothing(layer):
    for path in (ROOT / layer).rglob("__init__.py"):
        module = ast.parse(path.read_bytes())
        assert ast.get_docstring(module), path
        assert len(module.body) == 1, path


@cache
def import_graph():
    """For each of our modules, those of ours that it imports."""
    graph = {}
    for place, (top, *rest) in (found for layer in LAYERS for found in imports(layer)):
        own = graph.setdefault(place.partition(".py:")[0], set())
        candidates = ("/".join(rest), "/".join(rest[:-1])) if top == "thinwire" else ()
        own.update(it for it in candidates if (ROOT / f"{it}.py").exists())
    return graph


def test_no_files_import_each_other_in_a_circle():
    order = list(graphlib.TopologicalSorter(import_graph()).static_order())
    assert order.index("operators/join/join") < order.index("flows/cloud")


@pytest.mark.parametrize("job", ["flows/cloud", "flows/bridge"])
def test_the_cloud_side_takes_nothing_from_edge(job):
    reached, waiting = set(), {job}
    while waiting:
        reached |= waiting
        waiting = {it for module in waiting for it in import_graph().get(module, ())} - reached
    assert "transport/kafka/cluster" in reached
    assert not [module for module in reached if module.startswith("edge/")]


def test_a_folder_is_short_enough_to_be_its_own_table_of_contents():
    tops = [*(it for it in LAYERS if it != "cli"), "benchmarks", "docs", "tests"]
    suffixes = (".py", ".md", ".c")
    files = [it for top in tops for it in (ROOT / top).rglob("[!_]*") if it.suffix in suffixes]
    sizes = Counter(path.parent for path in files)
    assert not {folder: size for folder, size in sizes.items() if size > MOST_FILES}


def test_importing_thinwire_loads_nothing_until_a_name_is_used():
    script = "import sys, thinwire; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [it for it in loaded if it.startswith(("thinwire", "numpy"))] == ["thinwire"]


def test_the_names_that_editors_see_are_those_that_load():
    nodes = ast.walk(ast.parse((ROOT / "__init__.py").read_bytes()))
    ours = [it for it in nodes if isinstance(it, ast.ImportFrom) and "thinwire" in it.module]
    typed = {alias.name: node.module for node in ours for alias in node.names}
    assert typed == {name: getattr(thinwire, name).__module__ for name in thinwire.__all__}
    assert set(typed) <= set(dir(thinwire))
    with pytest.raises(AttributeError, match="spilt"):
        thinwire.spilt  # noqa: B018


def test_every_benchmark_imports_names_that_exist():
    """No test runs them, and mypy does not read them."""
    for place, parts in imports("benchmarks"):
        if parts[0] in ("benchmarks", "thinwire"):
            assert pkgutil.resolve_name(".".join(parts)) is not None, place
