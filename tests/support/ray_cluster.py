"""[STORE_MIB]: runs a Ray cluster of two nodes on loopback, until standard input ends."""

import sys

from ray.cluster_utils import Cluster

store_mib = int(sys.argv[1]) if sys.argv[1:] else 100
node = {"num_cpus": 1, "object_store_memory": store_mib << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
try:
    cluster.add_node(**node)
    cluster.wait_for_nodes()
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
