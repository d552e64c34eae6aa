#!/usr/bin/env bash
# Installs under .engines/ what tests/engines/servers.py starts. Needs micromamba, Maven and a JDK, 17 or later.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
engines=$(cd "$here/../../.." && pwd)/.engines

need() { command -v "$1" >/dev/null || { echo "$0 needs $1 to install $2. Put it on the PATH." >&2; exit 1; }; }

from_conda_forge() {
  need micromamba "$2"
  rm -rf "${engines:?}/$1"
  micromamba create --yes --quiet --prefix "$engines/$1" --override-channels --channel conda-forge "$2"
}

mkdir -p "$engines"
[ -x "$engines/minio/bin/minio" ] || from_conda_forge minio minio-server

# A PostgreSQL that the machine has will do. Debian keeps its programs off the PATH.
if ! compgen -G "/usr/lib/postgresql/*/bin/initdb" >/dev/null && [ ! -x "$engines/postgres/bin/initdb" ]; then
  from_conda_forge postgres postgresql
fi

rest=$engines/rest
sources=$(cat "$here/pom.xml" "$here/LoopbackRestServer.java" | cksum)
if [ "$(cat "$rest/built-from" 2>/dev/null)" != "$sources" ]; then
  need mvn "the REST server"
  need javac "the REST server"
  rm -rf "$rest"
  mvn --batch-mode --quiet --file "$here/pom.xml" dependency:copy-dependencies -DoutputDirectory="$rest/jars"
  javac -proc:none -classpath "$rest/jars/*" -d "$rest" "$here/LoopbackRestServer.java"
  echo "$sources" >"$rest/built-from"
fi
