"""A stand-in cloud for Ray's autoscaler. It has the head's machine, and never starts another."""

import os

from ray.autoscaler.node_provider import NodeProvider


class Cloud(NodeProvider):
    def non_terminated_nodes(self, tag_filters):
        return ["head-machine"]

    def is_running(self, node_id):
        return True

    def is_terminated(self, node_id):
        return False

    def node_tags(self, node_id):
        return {
            "ray-node-type": "head",
            "ray-user-node-type": "head",
            "ray-node-status": "up-to-date",
        }

    def internal_ip(self, node_id):
        return "127.0.0.2"

    external_ip = internal_ip

    def set_node_tags(self, node_id, tags):
        pass

    def create_node(self, node_config, tags, count):
        pass

    def terminate_node(self, node_id):
        with open(os.environ["ENDED_MACHINES"], "a") as ended:
            print(node_id, file=ended)
