#!/bin/sh
# Fetches the jars that Spark needs for Iceberg tables in a SQLite catalog. Run it from the project root.
set -eu

ICEBERG=1.12.0
SQLITE=3.50.3.0
JARS=.engines/spark

if ! command -v java >/dev/null || ! command -v mvn >/dev/null; then
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq default-jre-headless maven
fi

wanted="iceberg-spark-runtime-4.1_2.13-$ICEBERG.jar
sqlite-jdbc-$SQLITE.jar"
[ "$(ls "$JARS" 2>/dev/null)" = "$wanted" ] && exit 0

# The folder appears whole or not at all, and never holds two versions of a jar.
rm -rf "$JARS" "$JARS.partial"
for artifact in "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:$ICEBERG" "org.xerial:sqlite-jdbc:$SQLITE"; do
  mvn --quiet --batch-mode org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy \
    -Dartifact="$artifact" -DoutputDirectory="$PWD/$JARS.partial"
done
mv "$JARS.partial" "$JARS"
