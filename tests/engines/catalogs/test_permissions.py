"""The grant and the policy in docs/production.md are enough."""

import psycopg
import pytest

from iceberg_orchestrate import IcebergError, load_catalog
from iceberg_orchestrate.steps.doctor import examine
from tests.support import snippets

(GRANT,) = snippets("docs/production.md", "sql")
(POLICY,) = snippets("docs/production.md", "json")


@pytest.fixture(scope="module")
def catalog_of(postgres, minio):
    """The catalog as a user of the database sees it, with keys that the policy limits."""
    load_catalog("lake", uri=postgres, warehouse="s3://lake/warehouse", **minio.properties).list_namespaces()
    with psycopg.connect(postgres, autocommit=True) as owner:
        owner.execute("CREATE ROLE pipeline LOGIN; CREATE ROLE reader LOGIN")
        owner.execute(GRANT)
        owner.execute("GRANT SELECT ON iceberg_tables, iceberg_namespace_properties TO reader")
    role = {"RoleArn": "arn:aws:iam::0:role/pipeline", "RoleSessionName": "pipeline"}
    keys = minio.client("sts").assume_role(Policy=POLICY, **role)["Credentials"]
    properties = minio.properties | {
        "warehouse": "s3://lake/warehouse",
        "s3.access-key-id": keys["AccessKeyId"],
        "s3.secret-access-key": keys["SecretAccessKey"],
        "s3.session-token": keys["SessionToken"],
    }
    return lambda user: load_catalog("lake", uri=postgres.replace("postgres@", f"{user}@"), **properties)


def test_the_doctor_passes(catalog_of):
    assert {verdict.outcome for verdict in examine(catalog_of("pipeline"), None)} == {"ok"}


def test_the_policy_is_in_force(catalog_of):
    with pytest.raises(IcebergError, match="Access Denied"):
        catalog_of("pipeline").create_table("db.outside", [{"name": "id", "type": "long"}], location="s3://lake/other")


def test_a_reader_needs_only_select(catalog_of):
    catalog_of("pipeline").create_table("db.t", [{"name": "id", "type": "long"}]).append([{"id": 1}])
    table = catalog_of("reader").load_table("db.t")
    assert table.scan().to_arrow().to_pylist() == [{"id": 1}]
    with pytest.raises(IcebergError, match="permission denied"):
        table.append([{"id": 2}])
