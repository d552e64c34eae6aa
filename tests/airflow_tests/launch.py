"""Runs the checks in inside/ with real Airflow, and reports each as a test of the calling pytest.

They get a process of their own because Airflow reads its settings once, on import, and takes over logging and warnings.
That also lets another environment's Airflow run them. To work on one: python -m tests.airflow_tests.launch -k NAME
"""

import ast
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from examples.airflow_home import environment

ROOT = Path(__file__).parents[2]
INSIDE = Path(__file__).parent / "inside"


def checks_in(*modules):
    return [
        f"{module}::{node.name}"
        for module in modules
        for node in ast.parse((INSIDE / f"{module}.py").read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    ]


def python_of(version):
    """The interpreter of another Airflow's environment."""
    path = ROOT / f".engines/airflow-{version}/bin/python"
    assert path.exists(), f"{path} is missing. Run tests/engines/airflow_tests/environments.sh {version}"
    return path


def run_pytest(python, folder, arguments, variables=None, **options):
    (folder / "dags").mkdir()
    settings = environment(folder / "airflow", folder / "dags") | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [python, "-m", "pytest", "-q", "-p", "tests.airflow_tests.inside.harness", "-p", "no:cacheprovider"]
    command += ["--tb=short", f"--basetemp={folder / 'tmp'}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=settings | (variables or {}), text=True, **options)


class Outcomes:
    def __init__(self, python, folder, modules, variables=None):
        report = folder / "report.xml"
        arguments = [f"--junitxml={report}", "-o", "junit_logging=all", *(INSIDE / f"{name}.py" for name in modules)]
        done = run_pytest(python, folder, arguments, variables, capture_output=True, timeout=1800)
        self._output = (done.stdout + done.stderr)[-5000:]
        self._cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []

    def require_passed(self, check):
        module, name = check.split("::")
        cases = [c for c in self._cases if c.get("classname").endswith(module) and c.get("name").split("[")[0] == name]
        assert cases, f"{check} did not run:\n{self._output}"
        for case in cases:
            problems = [node.text for node in case if node.tag in ("failure", "error", "skipped")]
            assert not problems, "\n".join([case.get("name"), *problems, (case.findtext("system-out") or "")[-8000:]])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        given = sys.argv[1:] if any(".py" in argument for argument in sys.argv[1:]) else [INSIDE, *sys.argv[1:]]
        sys.exit(run_pytest(sys.executable, Path(scratch), ["-o", "python_files=check_*.py", *given]).returncode)
