#!/usr/bin/env bash
# Installs Azurite and SeaweedFS under .engines/. Needs npm and micromamba. Google's emulator comes with the dev-wide extra.
set -euo pipefail
engines=$(cd "$(dirname "$0")/../../.." && pwd)/.engines

need() { command -v "$1" >/dev/null || { echo "$0 needs $1 to install $2. Put it on the PATH." >&2; exit 1; }; }

if [ ! -f "$engines/azurite/node_modules/azurite/dist/src/blob/main.js" ]; then
  need npm Azurite
  mkdir -p "$engines/azurite"
  npm install --prefix "$engines/azurite" --ignore-scripts --no-audit --no-fund --silent azurite@3.37.0
fi
if [ ! -x "$engines/seaweedfs/bin/weed" ]; then
  need micromamba SeaweedFS
  rm -rf "$engines/seaweedfs"
  micromamba create --yes --quiet --prefix "$engines/seaweedfs" --override-channels --channel conda-forge seaweedfs=4.18
fi
