#!/usr/bin/env bash
# Unpacks Debian's MariaDB under .engines/, so that no service is installed. conda-forge has only its client.
set -euo pipefail
home=$PWD/.engines/mariadb

tests/engines/catalogs/install.sh

if [ ! -x "$home/usr/sbin/mariadbd" ]; then
  command -v apt-get >/dev/null || { echo "$0 needs apt-get to fetch MariaDB." >&2; exit 1; }
  apt-cache show mariadb-server-core >/dev/null 2>&1 || apt-get update -qq
  libraries=$(apt-cache depends mariadb-server-core | awk '$1 == "Depends:" && $2 ~ /^lib(aio|uring|numa|pmem)/ {print $2}')
  rm -rf "$home" "$home.partial"
  mkdir -p "$home.partial"
  (cd "$home.partial" && apt-get download -qq mariadb-server-core mariadb-server $libraries &&
    for package in *.deb; do dpkg-deb --extract "$package" . && rm "$package"; done)
  mv "$home.partial" "$home"
fi

# Not in the virtual environment, where a catalog would take psycopg2 for its own.
[ -d .engines/database-drivers/psycopg2 ] ||
  .venv/bin/uv pip install --quiet --python .venv/bin/python --target .engines/database-drivers \
    psycopg2-binary==2.9.13 mysql-connector-python==26.10.0
