"""Limits on identifiers, file names and package sizes in src, tests and benchmarks."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
MAX_ONE_WORD_FRACTION = 0.1
MAX_MODULE_COUNT = 13
FORBIDDEN_WORDS = re.compile(
    r"(?<![a-z])(circumstances|climb|crosses|crowded|doubtful|evened|evening|fewest|folders?|found"
    r"|gappy|gaps|lanes?|lasting|leap|lone|loud|mended|most|obstacle|ours|own|places?|placed|pulls"
    r"|rearranged|refuse|remembered|remembering|room|roomy|roster|shaky|spare|staying|summit|theirs"
    r"|twin|unsettled|usual|verb|wanted)(?![a-z])"
)
STANDARD_PHRASES = re.compile(r"(?<![a-z])(not_found|in_place|at_most)(?![a-z])")
VAGUE_NAMES = re.compile(
    r"alike|alone|apart|each|freedom|gains|given|kept|known|live|plain|reach|shown|spreads|taken"
    r"|turned|whole"
)
# Public names, as (enclosing class or function, identifier).
RELEASED_IDENTIFIERS = {("Changes", "kept"), ("run_analyze_command", "gaps")}
# Public one-word functions and methods, and the scikit-learn interface.
RELEASED_FUNCTIONS = re.compile(
    r"analyze|bootstrap|cells|compare|correlate|dropna|fit|holdout|load|missingness|predict"
    r"|recommend|replicate|resources|save|score|simulate|split|splitter|transform|variates|without"
)
EXEMPT_DECORATORS = re.compile(r"property|fixture|\.setter")


def convert_to_snake_case(name):
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().strip("_")


def has_forbidden_word(name):
    return bool(FORBIDDEN_WORDS.search(STANDARD_PHRASES.sub("", convert_to_snake_case(name))))


def iterate_bindings(parent, scope_name=""):
    """Yield (scope name, identifier, node) for each name that the code under `parent` binds."""
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield scope_name, name, node
                yield from iterate_bindings(node, scope_name if name == "__init__" else name)
                continue
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(attr=name, ctx=ast.Store())
                | ast.arg(arg=name)
                | ast.alias(asname=str(name))
                | ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
            ):
                yield scope_name, name, node
        yield from iterate_bindings(node, scope_name)


@pytest.fixture(scope="module")
def paths():
    directories = ("src", "tests", "benchmarks")
    return [path.relative_to(ROOT) for name in directories for path in (ROOT / name).rglob("*.py")]


@pytest.fixture(scope="module")
def bindings(paths):
    return [
        (f"{path}:{node.lineno}", name, node)
        for path in paths
        for scope_name, name, node in iterate_bindings(ast.parse((ROOT / path).read_bytes()))
        if (scope_name, name) not in RELEASED_IDENTIFIERS
    ]


def test_file_names_contain_no_forbidden_word(paths):
    assert not [path for path in paths if has_forbidden_word(str(path))]


def test_identifiers_contain_no_forbidden_word(bindings):
    assert not [(location, name) for location, name, _ in bindings if has_forbidden_word(name)]


def test_no_identifier_is_a_single_vague_word(bindings):
    assert not [
        (location, name)
        for location, name, _ in bindings
        if VAGUE_NAMES.fullmatch(convert_to_snake_case(name))
    ]


def test_one_word_function_names_are_rare(bindings):
    names = [
        name
        for _, name, node in bindings
        if isinstance(node, ast.FunctionDef)
        and not name.startswith("__")
        and not RELEASED_FUNCTIONS.fullmatch(name)
        and not any(EXEMPT_DECORATORS.search(ast.unparse(item)) for item in node.decorator_list)
    ]
    one_word_names = [name for name in names if "_" not in convert_to_snake_case(name)]
    assert len(one_word_names) <= MAX_ONE_WORD_FRACTION * len(names), sorted(set(one_word_names))


def test_packages_have_few_modules(paths):
    module_counts = Counter(
        path.parent for path in paths if path.parts[0] == "src" and path.name != "__init__.py"
    )
    assert not {path: count for path, count in module_counts.items() if count > MAX_MODULE_COUNT}
