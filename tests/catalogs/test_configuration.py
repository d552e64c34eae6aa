import sys

import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import ConfigurationError, MissingExtra, UnsupportedFeature
from tests.catalogs.contract import SCHEMA


def test_the_default_catalog_is_embedded_under_its_home(monkeypatch, tmp_path):
    home = tmp_path / "what? 100%"
    monkeypatch.setenv("ICEBERG_ORCHESTRATE_HOME", str(home))
    assert load_catalog().create_table("db.t", SCHEMA).location == f"file://{home}/warehouse/db/t"
    assert (home / "catalog.db").is_file()


def test_arguments_win_over_the_environment_and_that_over_the_file(monkeypatch, tmp_path):
    (tmp_path / "settings/.pyiceberg.yaml").write_text(
        "default-catalog: My-Lake\ncatalog:\n  my-lake:\n    uri: https://file.invalid\n    token: 0123\n"
        "    s3: {region: file, endpoint: file}\n    s3.access-key-id: file\n"
    )
    monkeypatch.setenv("PYICEBERG_CATALOG__MY_LAKE__S3__ACCESS_KEY_ID", "environment")
    monkeypatch.setenv("PYICEBERG_CATALOG__MY_LAKE__S3__REGION", "environment")
    catalog = load_catalog(s3={"region": "argument", "anonymous": True}, token=None)
    assert catalog.name == "My-Lake"
    assert catalog._backend.properties == {
        "uri": "https://file.invalid",
        "token": "0123",
        "s3.endpoint": "file",
        "s3.access-key-id": "environment",
        "s3.region": "argument",
        "s3.anonymous": "true",
    }


@pytest.mark.parametrize(
    ("properties", "backend"),
    [
        ({"uri": "sqlite://"}, "Sql"),
        ({"uri": "https://catalog.invalid"}, "Rest"),
        ({"type": "HADOOP", "warehouse": "s3://bucket"}, "Hadoop"),
        ({"uri": "thrift://hive.invalid"}, "Bridge"),
        ({"type": "glue"}, "Bridge"),
        ({"py-catalog-impl": "my.Catalog"}, "Bridge"),
    ],
)
def test_the_backend_is_chosen_without_a_request(properties, backend):
    assert type(load_catalog("lake", **properties)._backend).__name__ == f"{backend}Backend"


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({}, "is not configured.*PYICEBERG_CATALOG__LAKE__URI"),
        ({"type": "hadop"}, "Did you mean 'hadoop'"),
        ({"warehouse": "/data"}, "has no 'type'"),
        ({"type": "rest"}, "has no 'uri'"),
        ({"type": "hadoop"}, "has no 'warehouse'"),
        ({"uri": "sqlite://"}, "has no 'warehouse'"),
        ({"py-catalog-impl": "no.such.Catalog"}, "PyIceberg cannot open 'lake'"),
        ({"uri": "http://127.0.0.1:1", "rest.client.max-retries": "many"}, "rest.client.max-retries is 'many'"),
        ({"uri": "https://127.0.0.1:1", "ssl.cabundle": "/no/such.pem"}, "certificates .* cannot be loaded"),
    ],
)
def test_wrong_properties(properties, message):
    with pytest.raises(ConfigurationError, match=message):
        load_catalog("lake", **properties).create_table("db.t", SCHEMA)


def test_a_catalog_that_pyiceberg_only_reads_refuses_a_write_at_once():
    with pytest.raises(UnsupportedFeature, match="cannot commit to a dynamodb catalog"):
        load_catalog("lake", type="dynamodb").table("db.t").append([{"id": 1}])


def test_a_missing_extra_is_named(monkeypatch):
    for module in ("pyiceberg.exceptions", "psycopg", "psycopg2", "botocore.auth"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, properties in [
        ("bridge", {"type": "glue"}),
        ("postgres", {"uri": "postgresql://127.0.0.1:1/db"}),
        ("s3", {"uri": "http://127.0.0.1:1", "rest.sigv4-enabled": True}),
    ]:
        with pytest.raises(MissingExtra, match=rf"iceberg-orchestrate\[{extra}\]"):
            load_catalog("lake", **properties).list_namespaces()


@pytest.mark.parametrize(
    ("named", "backend"), [("hadoop.HadoopCatalog", "HadoopBackend"), ("aws.glue.GlueCatalog", "BridgeBackend")]
)
def test_a_java_class_names_the_type(tmp_path, named, backend):
    catalog = load_catalog(warehouse=tmp_path, **{"catalog-impl": f"org.apache.iceberg.{named}"})
    assert type(catalog._backend).__name__ == backend


def test_an_unknown_java_class_is_not_replaced_by_the_embedded_catalog(tmp_path, caplog):
    own = {"catalog-impl": "org.example.OwnCatalog", "warehouse": tmp_path}
    with pytest.raises(ConfigurationError, match="org.example.OwnCatalog, a Java class"):
        load_catalog(**own)
    assert load_catalog(uri="sqlite://", **own).list_namespaces() == []
    assert "org.example.OwnCatalog is not used" in caplog.text
