"""fsspec file systems, configured by Iceberg's usual properties, in Java's spelling and in PyIceberg's."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import fsspec

from ..errors import ConfigurationError, UnsupportedFeature, import_extra
from .aws import aws_identity, current_keys, first_of, wants_remote_signing
from .azure import AzureToken, azure_filesystem
from .locations import Location
from .redaction import raise_alone, redact
from .remote_signing import Signer, signing_session

Options: TypeAlias = dict[str, Any]
Properties: TypeAlias = Mapping[str, str]

_PACKAGES = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "abfs": ("adlfs", "azure")}  # each with its extra
_CONNECTIONS = 64  # more than the threads of one operation, so that none waits for another
_MAX_OPEN = 32
_GCS_METHODS = ("anon", "browser", "cache", "cloud", "google_default")

# fsspec's own cache never lets go, and vended credentials bring a new instance every hour. A forked child makes its
# own instances, and leaves its parent's alone: to close them would close the parent's connections.
_OPEN: dict[int, dict[str, Any]] = {}


def open_filesystem(location: Location, properties: Properties, signer: Signer | None = None) -> tuple[Any, str]:
    """The file system for a location that is not local, and the location's path in it."""
    protocol = "abfs" if location.scheme == "wasb" else location.scheme
    kind = _filesystem_class(protocol, properties)
    options, path = filesystem_options(location, properties, signer)
    key, instances = repr((kind, options)), _OPEN.setdefault(os.getpid(), {})
    if (filesystem := instances.get(key)) is None:
        # Other writers change a table's folders all the time, so no listing may be remembered.
        made = _made(protocol, kind, options | {"use_listings_cache": False, "skip_instance_cache": True})
        filesystem = instances.setdefault(key, made)
        for old in list(instances)[:-_MAX_OPEN]:
            instances.pop(old, None)
    return filesystem, path


def _made(protocol: str, kind: Any, options: Options) -> Any:
    """Options are plain values, which tell one file system from another. Objects take their place only here."""
    if protocol == "abfs":
        return azure_filesystem(kind, options)
    if protocol == "s3" and (signer := options.pop("signer", None)):
        options["session"] = signing_session(signer)
    if protocol == "s3" and "fixed_upload_size" in inspect.signature(kind.__init__).parameters:
        options["fixed_upload_size"] = True  # Cloudflare R2 takes only parts of equal size
    token = options.get("token") if protocol == "gs" else None
    if token and token not in _GCS_METHODS and not os.path.exists(token):
        # Given as text, gcsfs would post it to Google for a check, and refuse it in its last five minutes.
        options["token"] = import_extra("google.oauth2.credentials", "gcs").Credentials(token)
    return kind(**options)


def filesystem_options(location: Location, properties: Properties, signer: Signer | None = None) -> tuple[Options, str]:
    """The arguments for the file system's class, and the location's path in it."""
    scheme, authority, path = location
    if scheme == "s3":
        return _s3_options(properties, signer), authority + path
    if scheme == "gs":
        return _gcs_options(properties), authority + path
    if scheme in ("abfs", "wasb"):
        container, _, host = authority.partition("@")
        return _azure_options(properties, host), container + path
    if scheme in ("hdfs", "viewfs"):
        return _hdfs_options(properties, location), path
    url = f"{scheme}://{authority}{path}"
    return _filesystem_class(scheme, properties)._get_kwargs_from_urls(url), url


def is_true(properties: Properties, *keys: str) -> bool:
    return (first_of(properties, *keys) or "").strip().lower() in ("true", "1", "yes", "on")


def number_in(properties: Properties, key: str) -> float | None:
    try:
        number = float(properties[key]) if properties.get(key) else None
        if number is None or 0 <= number < float("inf"):
            return number
    except ValueError:
        pass
    raise ConfigurationError(f"The property {key} is {properties[key]!r}. Set it to a number from 0 up, or remove it.")


def _filesystem_class(protocol: str, properties: Properties) -> Any:
    if protocol in _PACKAGES and protocol not in fsspec.registry:
        import_extra(*_PACKAGES[protocol])
    try:
        return fsspec.get_filesystem_class("hdfs" if protocol == "viewfs" else protocol)
    except (ValueError, ImportError) as error:
        raise_alone(
            ConfigurationError(
                f"No file system handles {protocol}:// here ({redact(error, properties)}). "
                "Check the location, or install the fsspec package for it."
            )
        )


def _given(**options: Any) -> Options:
    return {name: value for name, value in options.items() if value is not None}


def _s3_options(properties: Properties, signer: Signer | None) -> Options:
    identity = aws_identity(properties, "s3")
    has_login = bool(identity.key or identity.profile or identity.role)
    if wants_remote_signing(properties) and not has_login and signer is None:
        raise UnsupportedFeature(
            "S3 remote signing needs a table from a REST catalog, opened without py-catalog-impl. Open it that way, "
            "or set s3.access-key-id and s3.secret-access-key, or s3.profile-name."
        )
    if signer and not has_login:
        login: Options = {"anon": True, "signer": signer}
    elif is_true(properties, "s3.anonymous"):
        login = {"anon": True}
    elif identity.role:
        keys = current_keys(identity)
        login = _given(key=keys.access_key, secret=keys.secret_key, token=keys.token)
    else:
        login = _given(key=identity.key, secret=identity.secret, token=identity.token, profile=identity.profile)
    style = "path" if is_true(properties, "s3.path-style-access") else None
    style = "virtual" if is_true(properties, "s3.force-virtual-addressing") else style
    proxy = first_of(properties, "s3.proxy-uri")
    return login | _given(
        endpoint_url=first_of(properties, "s3.endpoint"),
        client_kwargs=_given(region_name=identity.region),
        config_kwargs=_given(
            max_pool_connections=_CONNECTIONS,
            connect_timeout=number_in(properties, "s3.connect-timeout"),
            read_timeout=number_in(properties, "s3.request-timeout"),
            proxies=proxy and {"http": proxy, "https": proxy},
            s3=style and {"addressing_style": style},
        ),
        s3_additional_kwargs=_s3_encryption(properties)
        | _given(ACL=first_of(properties, "s3.acl"), StorageClass=first_of(properties, "s3.write.storage-class")),
        max_concurrency=1,  # or s3fs asks for a file's size before each read; our threads overlap whole files
    )


def _s3_encryption(properties: Properties) -> Options:
    kind = properties.get("s3.sse.type", "none").lower()
    algorithms = {"none": None, "s3": "AES256", "kms": "aws:kms", "dsse-kms": "aws:kms:dsse"}
    if kind not in algorithms:
        raise UnsupportedFeature(f"s3.sse.type={kind} is not supported. Use one of: {', '.join(algorithms)}.")
    return _given(
        ServerSideEncryption=algorithms[kind] or first_of(properties, "s3.server-side-encryption"),
        SSEKMSKeyId=first_of(properties, *(["s3.sse.key"] if "kms" in kind else []), "s3.sse-kms-key-id"),
    )


def _gcs_options(properties: Properties) -> Options:
    unsupported = ("gcs.encryption-key", "gcs.decryption-key", "gcs.impersonate.service-account")
    if named := next(filter(properties.get, unsupported), None):
        raise UnsupportedFeature(f"The property {named} is not supported. Use an engine that knows it, or remove it.")
    return _given(
        project=first_of(properties, "gcs.project-id"),
        token="anon" if is_true(properties, "gcs.no-auth") else first_of(properties, "gcs.oauth2.token"),
        access=first_of(properties, "gcs.access"),
        consistency=first_of(properties, "gcs.consistency"),
        requester_pays=first_of(properties, "gcs.user-project") or is_true(properties, "gcs.requester-pays") or None,
        endpoint_url=first_of(properties, "gcs.service.host"),
        default_location=first_of(properties, "gcs.default-bucket-location"),
    )


def _azure_options(properties: Properties, host: str) -> Options:
    """`host` is the location's account.dfs.core.windows.net, or empty. Java keys secrets by it, or by the account."""
    named = first_of(properties, "adls.account-name", "adls.auth.shared-key.account.name")
    account = host.partition(".")[0] or named
    blob_host = host.replace(".dfs.", ".blob.", 1)

    def for_account(key: str) -> str | None:
        suffixes = (host, blob_host, blob_host.replace(".blob.", ".dfs.", 1), account)
        return first_of(properties, *(f"{key}.{suffix}" for suffix in suffixes), key)

    options = _given(account_name=account, account_host=first_of(properties, "adls.account-host") or blob_host or None)
    connection = for_account("adls.connection-string")
    if connection and connection.startswith("https://"):  # Java takes an endpoint under this name
        options["account_host"], connection = connection.removeprefix("https://").rstrip("/"), None
    # One way to sign in, so that a token which the catalog vends is not overruled by a key.
    if sas_token := for_account("adls.sas-token"):
        return options | {"sas_token": sas_token}
    if token := properties.get("adls.token"):
        return options | {"credential": AzureToken(token)}
    return options | _given(
        connection_string=connection,
        account_key=first_of(properties, "adls.account-key", "adls.auth.shared-key.account.key"),
        credential=first_of(properties, "adls.credential"),
        tenant_id=first_of(properties, "adls.tenant-id"),
        client_id=first_of(properties, "adls.client-id"),
        client_secret=first_of(properties, "adls.client-secret"),
        anon=is_true(properties, "adls.anon"),
    )


def _hdfs_options(properties: Properties, location: Location) -> Options:
    host, _, port = location.authority.partition(":")
    if not host:
        host, port = properties.get("hdfs.host", "default"), properties.get("hdfs.port", "")
    if port and not port.isdecimal():
        raise ConfigurationError(f"The HDFS port {port!r} is not a number. Correct the location or hdfs.port.")
    return _given(
        host=f"viewfs://{host}" if location.scheme == "viewfs" else host,
        port=int(port or 0),  # 0 leaves it to Hadoop's configuration, which a name service needs
        user=first_of(properties, "hdfs.user"),
        kerb_ticket=first_of(properties, "hdfs.kerberos_ticket", "hdfs.kerberos-ticket"),
    )
