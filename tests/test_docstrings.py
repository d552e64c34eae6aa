"""Every public name has a docstring that describes its arguments or fields, and the examples run.

The sources are parsed, since Airflow needs a process of its own, and Ray and dbt are not installed. So the examples of
those three are not run here.
"""

import ast
import doctest
import functools
import re
import textwrap
from pathlib import Path

import pytest

import iceberg_orchestrate
from tests.compatibility.public_names import INTERNAL

PACKAGE = Path(iceberg_orchestrate.__file__).parent
IMPORTED, ONLY_PARSED = ("", "files", "dagster"), ("airflow", "ray", "dbt")
# Airflow calls these on an operator, and documents them.
AIRFLOWS_OWN = {"execute", "execute_complete", "poke", "get_openlineage_facets_on_complete"}
ERRORS = {name for name in iceberg_orchestrate.__all__ if hasattr(iceberg_orchestrate.errors, name)}


@functools.cache
def parsed(path):
    return ast.parse(path.read_text())


def definition(path, name):
    """The file and the node of a class or function, through any relative imports. None if it is not ours."""
    body = [inner for node in parsed(path).body for inner in (node.body if isinstance(node, ast.If) else [node])]
    for node in body:
        if getattr(node, "name", None) == name:
            return path, node
        if isinstance(node, ast.ImportFrom) and node.level and name in [alias.name for alias in node.names]:
            return definition(path.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py", name)
    return None


def with_bases(path, node):
    bases = (definition(path, base.id) for base in node.bases if isinstance(base, ast.Name))
    return [node, *(each for base in bases if base for each in with_bases(*base))]


def is_public(name):
    return not name.startswith("_") and name not in INTERNAL | AIRFLOWS_OWN


def arguments(function):
    given = function.args
    names = [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    names += [stars + argument.arg for stars, argument in (("*", given.vararg), ("**", given.kwarg)) if argument]
    return set(names) - {"self", "cls"}


def what_a_class_has(classes):
    """The fields of a dataclass or a model, the arguments of an operator, or else what `__init__` sets."""
    fields = {
        node.target.id
        for kind in classes
        for node in kind.body
        if isinstance(node, ast.AnnAssign) and is_public(node.target.id)
    }
    inits = [node for kind in classes for node in kind.body if getattr(node, "name", "") == "__init__"]
    if "template_fields" in fields or classes[0].name == "Remedy":
        return set().union(*map(arguments, inits))
    own = [node for init in inits if init in classes[0].body for node in ast.walk(init)]
    stored = [node for node in own if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return fields | {node.attr for node in stored if ast.unparse(node.value) == "self" and is_public(node.attr)}


def documented(package):
    """Each public name, its docstring, and the names that the docstring has to describe."""
    init = PACKAGE / package / "__init__.py"
    (exported,) = (n.value for n in parsed(init).body if isinstance(n, ast.Assign) and n.targets[0].id == "__all__")
    for name in sorted(set(ast.literal_eval(exported)) - {"__version__"}):
        path, node = definition(init, name)
        if isinstance(node, ast.FunctionDef):
            yield name, ast.get_docstring(node) or "", arguments(node)
            continue
        classes = with_bases(path, node)
        own_fields = what_a_class_has(classes[:1] if name == "RefreshResult" else classes)  # it points to its base
        yield name, ast.get_docstring(node) or "", own_fields
        for member in (member for kind in classes for member in kind.body if isinstance(member, ast.FunctionDef)):
            if is_public(member.name):
                yield f"{name}.{member.name}", ast.get_docstring(member) or "", arguments(member)


def section(docstring, *titles):
    return "".join(re.findall(rf"(?m)^(?:{'|'.join(titles)}):\n((?:    .*\n?)+)", docstring))


def entries(docstring, *titles):
    return re.findall(r"(?m)^    ([*\w]+): \S", section(docstring, *titles))


NAMES = {package: list(documented(package)) for package in (*IMPORTED, *ONLY_PARSED)}
EXAMPLES = {name: text for each in IMPORTED for name, doc, _ in NAMES[each] if (text := section(doc, "Example"))}


@pytest.fixture(params=NAMES, ids=lambda package: package or "core")
def names(request):
    assert NAMES[request.param]
    return NAMES[request.param]


def test_every_public_name_has_a_docstring(names):
    assert [name for name, docstring, _ in names if not docstring] == []


def test_the_described_arguments_and_fields_are_those_of_the_code(names):
    described = {name: sorted(entries(docstring, "Args", "Attributes")) for name, docstring, _ in names}
    assert described == {name: sorted(wanted) for name, _, wanted in names}


def test_the_listed_errors_exist(names):
    assert {error for _, docstring, _ in names for error in entries(docstring, "Raises")} <= ERRORS


def test_the_main_calls_have_an_example():
    calls = ("scan", "append", "overwrite", "upsert", "merge", "delete", "consumer", "checkpoint", "maintain")
    main = {"load_catalog", "Run", "NewFiles", "Query", "Catalog.refresh", *(f"Table.{call}" for call in calls)}
    assert main <= EXAMPLES.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    """Each starts from the `catalog` and `orders` that the example of Table makes, and imports all else itself."""
    monkeypatch.chdir(tmp_path)
    known = {}
    for text in dict.fromkeys([EXAMPLES["Table"], EXAMPLES[name]]):
        example = doctest.DocTestParser().get_doctest(textwrap.dedent(text), known, name, None, 0)
        outcome = doctest.DocTestRunner(verbose=False).run(example, clear_globs=False)
        assert outcome.attempted and not outcome.failed
        known = {key: example.globs[key] for key in ("catalog", "orders")}
