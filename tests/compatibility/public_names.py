"""Prints every public name with its arguments. To add one: python -m tests.compatibility.public_names --write"""

import ast
import dataclasses
import importlib
import inspect
import os
import sys
import tempfile
from pathlib import Path

PINNED = Path(__file__).with_name("public_names.txt")
PACKAGE = "iceberg_orchestrate"
# Without an underscore only because another layer calls them.
INTERNAL = {
    "advance",
    "acknowledge",
    "kept_in",
    "tags",
    "then",
    "of",
    "for_table",
    "document",
    "position",
    "depth",
}
CONSTRUCTED = ("Run", "MaintenancePolicy", "ReadOptions")


def arguments(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) else "")
        return
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith(PACKAGE)]
    if issubclass(value, Exception):
        yield f"{name} is {', '.join(base.__name__ for base in value.__bases__)}"
    elif hasattr(value, "model_fields"):
        yield from (f"{name}({field}=)" for field in value.model_fields)
        yield from (f"{name}.load()" for kind in ours if "load" in vars(kind))
    elif hasattr(value, "template_fields"):
        yield from (name + arguments(kind.__init__) for kind in ours if "__init__" in vars(kind))
    else:
        yield name + (arguments(value) if value.__name__ in CONSTRUCTED else "")
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for member in sorted({*fields, *(member for kind in ours for member in vars(kind))} - INTERNAL):
            if not member.startswith("_"):
                found = getattr(value, member, None)
                yield f"{name}.{member}" + (arguments(found) if inspect.isroutine(found) and callable(found) else "")


def public_names():
    for suffix in ("", ".files", ".dagster", ".airflow"):
        module = importlib.import_module(PACKAGE + suffix)
        for name in module.__all__:
            yield from describe(f"{suffix[1:]}.{name}".lstrip("."), getattr(module, name))
    yield from describe("inspect", type(importlib.import_module(PACKAGE).Table(None).inspect))
    # Read, not imported: Ray is not installed for the quick tests.
    for path in sorted(Path(importlib.import_module(PACKAGE).__file__).with_name("engines").glob("ray_*.py")):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef) and node.name in ("on_workers", "ray_executor", "read_dataset"):
                yield f"ray.{node.name}({', '.join(argument.arg for argument in node.args.args)})"
    main = importlib.import_module(f"{PACKAGE}.cli.app").main
    for name, command in sorted(main.commands.items()):
        yield f"iceberg-orchestrate {name} {' '.join(sorted(option for p in command.params for option in p.opts))}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["AIRFLOW_HOME"] = scratch
        text = "".join(f"{line}\n" for line in public_names())
    Path(PINNED if sys.argv[1] == "--write" else sys.argv[1]).write_text(text)
