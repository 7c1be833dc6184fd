"""No modules import each other in a cycle, even inside functions or under `TYPE_CHECKING`."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"


def find_imported_modules(path, module_names):
    """Yield the submodule that each imported name is, or else the module that defines it."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        for alias in node.names if isinstance(node, ast.ImportFrom) else ():
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in module_names else node.module


def test_modules_have_a_topological_order():
    paths = {
        ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    imports = {name: set(find_imported_modules(path, paths)) for name, path in paths.items()}
    order = list(TopologicalSorter(imports).static_order())  # it raises CycleError
    assert order.index("covary.core.errors") < order.index("covary.fitting.engine")
