# Installs the programs that some tests need. Sourced by .ci/run.

if ! command -v git >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends git >/dev/null
fi

# Debian 12's docker-compose is the retired version 1.
compose_prefix="${XDG_CACHE_HOME:-$HOME/.cache}/gatherless/compose"
export PATH="$compose_prefix/bin:$PATH"
if [[ "$(docker-compose config --help 2>/dev/null)" != *--format* ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "Install docker-compose 2 or newer, or micromamba to fetch it." >&2
        return 1
    fi
    micromamba create --quiet --yes --prefix "$compose_prefix" --channel conda-forge docker-compose
    hash -r
fi

# A real S3 server.
seaweedfs_prefix="${XDG_CACHE_HOME:-$HOME/.cache}/gatherless/seaweedfs"
export PATH="$PATH:$seaweedfs_prefix/bin"
if ! command -v weed >/dev/null; then
    micromamba create --quiet --yes --prefix "$seaweedfs_prefix" --channel conda-forge seaweedfs
fi

if ! command -v chromium >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium \
        fonts-dejavu-core >/dev/null
fi

# A mount that gives no file events.
if ! command -v bindfs >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends bindfs >/dev/null
fi
