#!/bin/sh
# Writes secrets/ for kustomization.yaml: a self-signed certificate, a secret for clients and the storage credentials
# that are in the environment. It changes nothing if the folder exists.
set -eu
cd "$(dirname "$0")"
umask 077
mkdir secrets
cd secrets

openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 730 -subj /CN=riffle \
    -addext subjectAltName=DNS:riffle,DNS:riffle.riffle,DNS:riffle.riffle.svc -keyout tls.key -out tls.crt
printf %s "$(openssl rand -hex 24)" >secret
echo "- {name: trainers, secret: \"$(cat secret)\", recipes: [\"*\"]}" >access.yaml
env | grep -E '^AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|ENDPOINT_URL|DEFAULT_REGION)=' >storage.env || true
