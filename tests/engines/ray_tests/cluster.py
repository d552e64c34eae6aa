"""A real local Ray cluster as a fixture, whose workers can be killed while they write."""

import contextlib
import os
import signal

import pytest

KILL_FLAG = "ICEBERG_TEST_KILL_FLAG"


def arm_workers():
    """In each worker: once the flag file is there, the next worker to finish a data file takes it, and is killed."""
    from iceberg_orchestrate.write import data_files

    real = data_files.write_parquet

    def write_then_die(*arguments):
        file = real(*arguments)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.environ[KILL_FLAG])
            os.kill(os.getpid(), signal.SIGKILL)
        return file

    data_files.write_parquet = write_then_die


@pytest.fixture(scope="module")
def kill_flag(tmp_path_factory):
    return tmp_path_factory.mktemp("flag") / "kill"


@pytest.fixture(scope="module")
def ray(tmp_path_factory, kill_flag):
    # Without this file in its home, Ray asks the cloud metadata addresses where it runs.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": 0,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
        KILL_FLAG: kill_flag,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**settings, "PYTHONPATH": os.getcwd()}.items():
            patch.setenv(name, str(value))
        import ray

        hook = {"worker_process_setup_hook": "tests.engines.ray_tests.cluster.arm_workers"}
        ray.init(address="local", num_cpus=2, include_dashboard=False, runtime_env=hook)
        try:
            yield ray
        finally:
            ray.shutdown()
