#!/usr/bin/env bash
# Train the digits example on two nodes. Run it on both, with a root that both can reach:
#
#   node0$ examples/launchers/two_nodes.sh 0 node0 /shared/evals/digits
#   node1$ examples/launchers/two_nodes.sh 1 node0 /shared/evals/digits
#
# Node 0 runs the aggregator too, and exits with 0 only if every evaluation was scored.
set -euo pipefail

if [[ $# != 3 || $1 != [01] ]]; then
    echo "usage: $0 NODE (0 or 1) HOST_OF_NODE_0 ROOT" >&2
    exit 2
fi
node=$1 first_host=$2 root=$3

train=(
    torchrun --nnodes=2 --node-rank="$node" --nproc-per-node="${RANKS_PER_NODE:-2}"
    --master-addr="$first_host" --master-port="${MASTER_PORT:-29500}"
    "$(dirname "$0")/../train_digits.py" "$root"
)
if [[ $node != 0 ]]; then
    exec "${train[@]}"
fi

aggregator watch "$root" &
watcher=$!
trap 'kill "$watcher" 2>/dev/null || true; wait' EXIT

"${train[@]}"

# `watch` gives no verdict. This scores what it has not reached, and sets the exit status.
kill "$watcher" || true
aggregator run "$root" --wait 180
