"""A Hive metastore binds every interface, so it runs with its clients in a network namespace that has only loopback."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

CHECKS = Path(__file__).with_name("inside") / "check_metastore.py"


def test_a_metastore_through_the_bridge():
    # The namespace of processes ends the servers along with the checks, however those end.
    isolated = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * bool(os.geteuid())]
    with_loopback = ["sh", "-c", 'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && "$@"', "sh"]
    checks = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--durations=6", CHECKS]
    assert subprocess.run([*isolated, *with_loopback, *checks], cwd=ROOT, timeout=900).returncode == 0
