"""Connections: which catalog a task opens, and what it may say about it."""

import logging

import pytest
from airflow.providers_manager import ProvidersManager
from airflow.secrets.environment_variables import EnvironmentVariablesBackend

from iceberg_orchestrate import ConfigurationError, UnsupportedFeature, load_catalog
from iceberg_orchestrate.airflow import IcebergWriteOperator, iceberg_catalog
from iceberg_orchestrate.airflow.compat import AIRFLOW_3, AIRFLOW_VERSION
from tests.airflow_tests.inside.harness import judged, new_dag, run

if AIRFLOW_VERSION >= (3, 1):
    from airflow.sdk._shared.secrets_masker import redact
elif AIRFLOW_3:
    from airflow.sdk.execution_time.secrets_masker import redact
else:
    from airflow.utils.log.secrets_masker import redact


@pytest.fixture
def lake(tmp_path):
    return {"type": "sql", "uri": f"sqlite:///{tmp_path}/lake.db", "warehouse": f"file://{tmp_path}/lake"}


def load(task_id, **options):
    return IcebergWriteOperator(task_id=task_id, table="db.t", python_callable=lambda: [{"id": 1}], **options)


def test_the_provider_is_registered():
    assert "iceberg-orchestrate" in ProvidersManager().providers


def test_only_the_default_connection_may_be_missing(catalog, lake, connection, caplog):
    connection("lake", "iceberg", extra=lake)
    with new_dag() as dag:
        load("named", iceberg_conn_id="lake")
        load("typo", iceberg_conn_id="lak")
    assert "AIRFLOW_CONN_LAK" in run(dag).error("typo", ConfigurationError)
    assert judged(load_catalog("lake", **lake).load_table("db.t")) == [1]
    assert not catalog.table_exists("db.t")
    if AIRFLOW_VERSION >= (3, 3):  # the environment that has the official provider
        from airflow.providers.apache.iceberg.hooks.iceberg import IcebergHook

        assert IcebergHook("lake").load_table("db.t").scan().to_arrow().to_pylist() == [{"id": 1}]

    with caplog.at_level(logging.INFO, "iceberg_orchestrate"):
        assert iceberg_catalog().name == "default"
    assert "no connection 'iceberg_default'. Using the catalog 'default' at sqlite:" in caplog.text


def test_a_secrets_backend_that_is_down_is_not_taken_for_a_missing_connection(catalog, monkeypatch):
    def down(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(EnvironmentVariablesBackend, "get_conn_value", down)
    with new_dag() as dag:
        load("load")
    assert "not known whether" in run(dag).error("load", ConfigurationError)
    assert not catalog.table_exists("db.t")


def test_a_rest_connection_and_its_secrets(connection):
    extra = {"warehouse": "w", "s3.secret-access-key": "storage-s3cret", "header.Authorization": "Bearer be4rer"}
    connection("rest", "iceberg", host="http://127.0.0.1:9/api/", login="me", password="cl1ent-pass", extra=extra)
    properties = iceberg_catalog("rest")._backend.properties  # opening a catalog sends no request
    assert properties == {**extra, "type": "rest", "uri": "http://127.0.0.1:9/api", "credential": "me:cl1ent-pass"}
    assert redact("storage-s3cret be4rer cl1ent-pass w") == "*** *** *** w"


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (
            "aws",
            {"login": "AKID", "password": "aws-s3cret", "extra": {"region_name": "eu-west-1", "role_arn": "arn:r"}},
            {
                "s3.access-key-id": "AKID",
                "s3.secret-access-key": "aws-s3cret",
                "s3.region": "eu-west-1",
                "s3.role-arn": "arn:r",
            },
        ),
        ("wasb", {"login": "acct", "password": "az-k3y"}, {"adls.account-name": "acct", "adls.account-key": "az-k3y"}),
        (
            "adls",
            {"login": "app", "password": "az-s3cret", "extra": {"tenant_id": "t"}},
            {"adls.client-id": "app", "adls.client-secret": "az-s3cret", "adls.tenant-id": "t"},
        ),
    ],
)
def test_storage_credentials_come_from_another_connection(lake, connection, kind, fields, expected):
    connection("store", kind, **fields)
    connection("lake", "iceberg", extra=lake | {"storage_conn_id": "store"})
    assert iceberg_catalog("lake")._backend.properties == lake | expected
    assert redact(fields["password"]) == "***"


def test_a_storage_connection_that_cannot_be_honoured_is_refused(lake, connection):
    connection("lake", "iceberg", extra=lake | {"storage_conn_id": "store"})
    with pytest.raises(ConfigurationError, match="no connection 'store'"):
        iceberg_catalog("lake")
    connection("store", "ftp")
    with pytest.raises(UnsupportedFeature, match="'ftp'"):
        iceberg_catalog("lake")
    connection("store", "aws", extra={"role_arn": "arn:r", "assume_role_method": "assume_role_with_saml"})
    with pytest.raises(UnsupportedFeature, match="assume_role_method"):
        iceberg_catalog("lake")
