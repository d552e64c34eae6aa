"""Sphinx's settings. `make docs` builds the site, which needs no network to build or to read."""

import atexit
import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from pygments.lexer import inherit
from pygments.lexers import SqlLexer
from pygments.token import Comment
from sphinx.util.logging import getLogger

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from iceberg_orchestrate import __version__  # noqa: E402
from tests.compatibility.public_names import INTERNAL, PACKAGE, PINNED  # noqa: E402

# Importing Airflow writes its settings and a folder of logs.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-docs-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)
logging.getLogger("airflow").setLevel(logging.WARNING)

project = html_title = PACKAGE
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

myst_heading_anchors = 4
smartquotes_action = "D"  # dashes only, since a quoted value in a docstring is there to be copied
default_role = "literal"
add_module_names = False
toc_object_entries_show_parents = "hide"

autodoc_mock_imports = ["ray", "dbt", "dbt_common"]
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_numpy_docstring = False

html_theme = "furo"
html_static_path = ["site"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False


class DbtSqlLexer(SqlLexer):
    """SQL with a dbt model's templates in it."""

    tokens = {"root": [(r"\{\{.*?\}\}(?!\)|\})", Comment.Preproc), inherit]}  # noqa: RUF012


def add_navigation(app, name, source):
    """The sidebar is the start page's list of pages, so that page needs no directive and reads as plain Markdown."""
    if name == "index":
        for caption, section in re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", source[0], re.MULTILINE):
            links = re.findall(r"^- \[(.*?)\]\((.*?)\.md\)", section, re.MULTILINE)
            pages = "\n".join(f"{title} <{page}>" for title, page in links)
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def skip_internal(app, what, name, value, skip, options):
    return True if name in INTERNAL else None


def hide_internal_constructor(app, what, name, value, options, signature, returned):
    """Users get a Table or a Scan from a call. Only a class whose docstring lists arguments is theirs to construct."""
    if what in ("class", "exception") and "Args:" not in (value.__doc__ or ""):
        return "", None
    return None


def name_template_fields(app, what, name, value, options, lines):
    """An operator's class knows which arguments Airflow renders, so its docstring does not repeat them."""
    if what == "class" and (fields := getattr(value, "template_fields", None)):
        lines += ["", f":Templated: {', '.join(f'``{field}``' for field in fields)}"]


def require_public_names(app, env):
    """Fail the build if a public class, function or method is not in the API reference."""
    documented = set(env.domains["py"].objects)
    for line in PINNED.read_text().splitlines():
        name = re.match(r"[\w.]+", line)[0]
        # A field is described in its class's docstring, and `inspect` is an instance of Inspect.
        is_field = line == name and name.split(".")[-2:][0][0].isupper() and "." in name
        is_elsewhere = name.split(".")[0] in ("iceberg", "inspect", "__version__")
        if not (is_field or is_elsewhere or f"{PACKAGE}.{name}" in documented):
            getLogger(__name__).warning("%s is public, but no page in docs/api/ has it.", name)


def setup(app):
    app.add_lexer("sql", DbtSqlLexer)
    app.connect("source-read", add_navigation)
    app.connect("autodoc-skip-member", skip_internal)
    app.connect("autodoc-process-signature", hide_internal_constructor)
    app.connect("autodoc-process-docstring", name_template_fields, priority=600)  # after napoleon
    app.connect("env-check-consistency", require_public_names)
