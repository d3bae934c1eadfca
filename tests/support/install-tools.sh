#!/bin/sh
# Installs into .tools what the tests run besides Python: SeaweedFS, grpcurl and promtool. Run it through make.
set -eu

if [ -x .tools/bin/weed ]; then
    :
elif command -v micromamba >/dev/null; then
    mkdir -p .tools/conda-meta # `create` would refuse the folder if tests/deploy/install-tools.sh had made it
    micromamba install -q -y -p "$PWD/.tools" -c conda-forge seaweedfs grpcurl prometheus
else
    echo "micromamba is missing, so the S3 tests use moto's server in place of SeaweedFS."
    "$BIN/pip" install -q "moto[server]"
fi

# conda-forge's Prometheus has no promtool. Debian's is only unpacked, so it needs no root and starts no service.
if [ ! -x .tools/bin/promtool ] && ! command -v promtool >/dev/null && command -v apt-get >/dev/null; then
    folder=$(mktemp -d)
    mkdir -p .tools/bin
    (cd "$folder" && apt-get -qq download prometheus && dpkg -x prometheus_*.deb .) >/dev/null 2>&1 &&
        cp "$folder/usr/bin/promtool" .tools/bin/ || echo "promtool could not be fetched, so its tests are skipped."
    rm -r "$folder"
fi
