#!/bin/sh
# Installs the programs that `make test-slow` checks deploy/ with. It needs micromamba and, for Slurm and systemd,
# root on Debian or Ubuntu. It starts no service.
set -eu

prefix=$(cd "$(dirname "$0")/../.." && pwd)/.tools/deploy
if [ ! -x "$prefix/bin/kube-apiserver" ]; then
    micromamba create -q -y -p "$prefix" -c conda-forge \
        docker-compose etcd kubernetes-client kubernetes-server shellcheck
fi

# While this file says 101, installing a package does not start its service.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi
apt-get update -q
DEBIAN_FRONTEND=noninteractive apt-get install -q -y --no-install-recommends \
    iproute2 munge openssl python3-venv slurm-wlm systemd

# conda-forge's Prometheus has no promtool.
if [ ! -x "$prefix/bin/promtool" ]; then
    folder=$(mktemp -d)
    (cd "$folder" && apt-get download prometheus && dpkg -x prometheus_*.deb . && cp usr/bin/promtool "$prefix/bin/")
    rm -r "$folder"
fi
