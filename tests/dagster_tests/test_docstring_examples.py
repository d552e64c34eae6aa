"""The examples in the Dagster adapter's docstrings make their definitions without an error."""

import pytest

from tests.test_docstrings import examples, run_example

EXAMPLES = examples("dagster")


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name):
    outcome, _ = run_example(name, EXAMPLES[name], {})
    assert outcome.attempted and not outcome.failed
