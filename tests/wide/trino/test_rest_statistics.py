"""Iceberg's Java REST server takes the update that carries statistics over."""

from iceberg_orchestrate import load_catalog
from tests.core.test_statistics import check_that_statistics_last
from tests.engines import servers


def test_statistics_outlive_maintenance():
    with servers.rest_server() as uri:
        check_that_statistics_last(load_catalog("lake", uri=uri))
