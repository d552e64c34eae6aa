#!/usr/bin/env bash
# Installs Debezium under .engines/, and compiles Capture.java. Needs Maven and a JDK, 17 or later.
set -euo pipefail
here=tests/wide/debezium
home=$PWD/.engines/debezium

for program in mvn javac; do
  command -v $program >/dev/null || { echo "$0 needs $program to install Debezium. Put it on the PATH." >&2; exit 1; }
done

sources=$(cat $here/pom.xml $here/Capture.java | cksum)
[ "$(cat "$home/built-from" 2>/dev/null)" = "$sources" ] && exit 0

rm -rf "$home"
mvn --batch-mode --quiet --file $here/pom.xml dependency:copy-dependencies -DoutputDirectory="$home/jars"
javac -proc:none -nowarn -classpath "$home/jars/*" -d "$home" $here/Capture.java
echo "$sources" >"$home/built-from"
