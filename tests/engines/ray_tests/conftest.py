from tests.engines.ray_tests.cluster import kill_flag, ray  # noqa: F401
