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

# Azure's own emulator. Later releases need Node 22.
azurite_prefix="${XDG_CACHE_HOME:-$HOME/.cache}/gatherless/azurite"
export PATH="$PATH:$azurite_prefix/node_modules/.bin"
if ! command -v npm >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends nodejs npm >/dev/null
fi
if ! command -v azurite-blob >/dev/null; then
    npm install --prefix "$azurite_prefix" --silent --ignore-scripts --no-audit --no-fund \
        azurite@3.35.0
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

# It scrapes the live page.
if ! command -v prometheus >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        prometheus >/dev/null
fi
