#!/usr/bin/env bash
# Builds an image with no Docker engine, into a buildah store in the folder STORE:
#   docker/build.sh STORE NAME [options for `buildah bud`]
# BASE_IMAGE names the base. Without it, debootstrap makes one, which needs root.
set -euo pipefail
[ $# -ge 2 ] || { echo "Usage: $0 STORE NAME [options for buildah bud]" >&2; exit 2; }
store="$(realpath -m -- "$1")" name="$2"
shift 2
cd "$(dirname "$0")/.."

buildah() { command buildah --storage-driver vfs --root "$store" --runroot "$store/run" "$@"; }

make_base() (
    container="$(buildah from scratch)"
    trap 'buildah rm "$container" >/dev/null' EXIT
    tree="$(buildah mount "$container")"
    debootstrap --variant=minbase --include=ca-certificates,python3-venv \
        bookworm "$tree" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} | sed -n '/^[EW]: /p' >&2
    rm -rf "$tree"/var/cache/apt/* "$tree"/var/lib/apt/lists/* "$tree"/usr/share/{info,locale,man}
    buildah commit --quiet "$container" "$BASE_IMAGE" >/dev/null
)

if [ -z "${BASE_IMAGE:-}" ]; then
    BASE_IMAGE=localhost/gatherless-base
    buildah inspect --type image "$BASE_IMAGE" >/dev/null 2>&1 || make_base
fi

buildah bud --isolation chroot --file docker/Dockerfile --tag "$name" \
    --build-arg "BASE_IMAGE=$BASE_IMAGE" \
    ${PIP_INDEX_URL:+--build-arg "PIP_INDEX_URL=$PIP_INDEX_URL"} \
    ${PIP_CERT:+--secret "id=pip_cert,src=$PIP_CERT"} \
    "$@" .
