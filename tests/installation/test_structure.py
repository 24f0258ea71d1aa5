"""Rules for the source that neither ruff nor the import contract can state."""

import ast
import builtins
import graphlib
import re
from pathlib import Path

import grimp
import pytest

from nnkiln.graph import errors

ROOT = Path(__file__).parents[2]
PRODUCT = ROOT / "src/nnkiln"
NNAPI = PRODUCT / "nnapi"  # its classes are all public, so what they share with each other is hidden from users
OF_LIBRARIES = {"_cfn", "_cl", "_exit", "_lock", "_processes", "_asdict", "_replace", "_fields"}
OUR_ERRORS = {name for name, value in vars(errors).items() if isinstance(value, type)} - set(vars(builtins))


@pytest.fixture(scope="module")
def sources():
    paths = (path for folder in (PRODUCT, ROOT / "benchmarks", ROOT / "tools") for path in folder.rglob("*.py"))
    return {path: list(ast.walk(ast.parse(path.read_text("utf-8")))) for path in paths}


def is_private(name):
    return re.fullmatch(r"_[^_].*", name)


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def declared(nodes):
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    names |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return names | {node.attr for node in nodes if isinstance(node, ast.Attribute) and is_own(node)}


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions, and those for type checking, count too."""
    graph = grimp.build_graph("nnkiln", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_private_members_stay_in_their_modules(sources):
    in_nnapi = declared([node for path in sources if NNAPI in path.parents for node in sources[path]])
    found = []
    for path, nodes in sources.items():
        allowed = OF_LIBRARIES | (in_nnapi if NNAPI in path.parents else declared(nodes))
        for node in nodes:
            if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr not in allowed:
                found.append(f"{path}:{node.lineno}: {node.attr}")
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("nnkiln"):
                found += [f"{path}:{node.lineno}: {alias.name}" for alias in node.names if is_private(alias.name)]
    assert not found


def test_no_code_takes_the_message_of_our_own_error_apart(sources):
    """`Fault.of` gives its parts. To fold its white space is no harm."""
    parsing = r"str\({0}\)(\[|\.(?!split(lines)?\(\)))|\bin str\({0}\)|\b{0}\.args"
    parsing += r"|\.(sub|search|match|fullmatch|findall)\(.*str\({0}\)"
    found = [
        f"{path}:{node.lineno}"
        for path, nodes in sources.items()
        for node in nodes
        if isinstance(node, ast.ExceptHandler)
        and node.name
        and OUR_ERRORS & {*re.findall(r"\w+", ast.unparse(node.type))}
        if re.search(parsing.format(node.name), ast.unparse(node))
    ]
    assert not found
