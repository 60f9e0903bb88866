import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "flows", "factoring", "infra", "edge", "recordings", "bundle", "operators"]
TRAINING_LIBRARIES = {"jax", "lightgbm", "optax", "sklearn", "skops", "xgboost"}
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
