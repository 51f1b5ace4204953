#!/bin/sh
# Installs in the folder $1, from conda-forge, those programs of `make check-deploy` that are not on PATH.
set -eu

programs= packages=
for tool in helm:kubernetes-helm=4.2.0 docker-compose:docker-compose=5.5.1 traefik:traefik=3.7.1 prometheus:prometheus=2.34.0; do
  if ! command -v "${tool%:*}" >/dev/null; then
    programs="$programs ${tool%:*}" packages="$packages ${tool#*:}"
  fi
done
[ -n "$packages" ] || exit 0

if ! command -v micromamba >/dev/null; then
  echo "make check-deploy needs these programs on PATH:$programs. Install them, or micromamba, which fetches them." >&2
  exit 2
fi
echo "Installing$programs into $1 ..."
[ -d "$1/conda-meta" ] && action=install || action=create
exec micromamba $action --quiet --yes --prefix "$PWD/$1" --override-channels --channel conda-forge $packages
