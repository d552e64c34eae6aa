import subprocess
import sys

from tests.compatibility.public_names import PINNED
from tests.support import ROOT


def test_public_names_and_signatures_are_as_pinned(tmp_path):
    """A released line may gain optional arguments at its end, and must never go. Airflow needs its own process."""
    found = tmp_path / "names.txt"
    subprocess.run([sys.executable, "-m", "tests.compatibility.public_names", found], cwd=ROOT, check=True)
    assert found.read_text().splitlines() == PINNED.read_text().splitlines()
