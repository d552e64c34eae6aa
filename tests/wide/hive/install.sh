#!/usr/bin/env bash
# The metastore is in pyspark's own jars. This adds Java, Iceberg's jar for Spark, and the tools for a network namespace.
set -euo pipefail

tests/engines/spark/install.sh

PATH=$PATH:/usr/sbin:/sbin
if ! command -v ip >/dev/null || ! command -v unshare >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq iproute2 util-linux
fi
