"""The provider's checks, in the environments that environments.sh builds."""

import functools

from tests.airflow_tests.launch import Outcomes, checks_in, python_of
from tests.engines.servers import postgres

# Each topic, and the first Airflow that has what it needs.
TOPICS = dict.fromkeys(("write", "once", "sensor", "upkeep", "tables", "steps", "connections", "postgres"), (2, 10))
TOPICS |= {"polling": (3, 0), "partitions": (3, 2)}


def modules_of(version):
    release = tuple(map(int, version.split(".")))
    return [f"check_{topic}" for topic, since in TOPICS.items() if release >= since]


def checks_of(*versions):
    return [(version, check) for version in versions for check in checks_in(*modules_of(version))]


def outcomes_by_version(tmp_path_factory):
    """A function that runs a version's checks when it is first asked for them."""

    @functools.cache
    def outcomes(version):
        with postgres() as uri:
            variables = {"AIRFLOW_CONN_POSTGRES": "postgres://" + uri.partition("://")[2]}
            return Outcomes(python_of(version), tmp_path_factory.mktemp(version), modules_of(version), variables)

    return outcomes
