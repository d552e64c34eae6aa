#!/usr/bin/env bash
# Installs Trino, a Java that can run it, and PostgreSQL under .engines/. Needs Maven, and micromamba for what is missing.
set -euo pipefail
TRINO=476
LEAST_JAVA=24
home=$PWD/.engines/trino

tests/engines/catalogs/install.sh

if [ ! -d "$home/trino-server-$TRINO" ]; then
  rm -rf "$home"
  mvn --quiet --batch-mode org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy \
    -Dartifact="io.trino:trino-server:$TRINO:tar.gz" -DoutputDirectory="$home/partial"
  # All of it, since the plugins share their jars as hard links. Each plugin that stays slows the start.
  tar -xzf "$home"/partial/*.tar.gz -C "$home/partial"
  find "$home/partial/trino-server-$TRINO/plugin" -mindepth 1 -maxdepth 1 ! -name iceberg -exec rm -rf {} +
  mv "$home/partial/trino-server-$TRINO" "$home"
  rm -rf "$home/partial"
fi

is_new_enough() { [ "$(sed -n 's/^JAVA_VERSION="\([0-9]*\).*/\1/p' "$1/release" 2>/dev/null)" -ge $LEAST_JAVA ] 2>/dev/null; }

for jdk in "${TRINO_JAVA_HOME:-}" "${JAVA_HOME:-}" /usr/lib/jvm/* "$home/conda/lib/jvm" ""; do
  is_new_enough "$jdk" && break
done
if [ -z "$jdk" ]; then
  command -v micromamba >/dev/null ||
    { echo "Trino needs Java $LEAST_JAVA or later. Set TRINO_JAVA_HOME, or put micromamba on the PATH." >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$home/conda" --override-channels --channel conda-forge openjdk=25
  jdk=$home/conda/lib/jvm
fi
ln -sfn "$jdk" "$home/jdk"
