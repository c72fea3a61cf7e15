"""Where Kubernetes' own scheduler and controllers put shards, and when they move them."""

from collections import Counter

import pytest

from cluster import (
    component,
    create,
    evict,
    get,
    helm_install,
    kubectl,
    live_pods,
    name_of,
    set_status,
    wait_for_pods,
)
from commands import need, until


def ready(status):
    return [{"type": "Ready", "status": status}]


@pytest.fixture
def place_shards(cluster, namespace):
    """Schedules four shards on made-up nodes in the given zones, and calls them ready."""
    need("kube-scheduler")

    def place(zones, *arguments):
        nodes = []
        for number, zone in enumerate(zones):
            name = f"{namespace}-{zone or 'node'}-{number}"
            labels = {"kubernetes.io/hostname": name, "test": namespace}
            labels |= {"topology.kubernetes.io/zone": zone} if zone else {}
            # Left to itself, the scheduler would put every shard on the one large node.
            size = 2 if number else 200
            room = {"cpu": str(size), "memory": f"{2 * size}Gi", "pods": "100"}
            nodes.append(
                {
                    "apiVersion": "v1",
                    "kind": "Node",
                    "metadata": {"name": name, "labels": labels},
                    "status": {"allocatable": room, "conditions": ready("True")},
                }
            )
        create(*nodes)
        helm_install(f"--set=nodeSelector.test={namespace}", *arguments)
        until(lambda: sum("nodeName" in pod["spec"] for pod in live_pods()) == 4, "scheduling")
        for pod in (pods := live_pods()):
            set_status("pod", name_of(pod), phase="Running", conditions=ready("True"))
        return pods

    # Other tests' pods would be bound to these nodes too.
    kubectl("delete", "deployments,jobs,replicasets,pods", "--all", "-A", "--force", "--wait=false")
    with component(cluster, "kube-scheduler"):
        yield place
    kubectl("delete", "nodes", "--all")


@pytest.mark.parametrize(
    ("zones", "expected"),
    [([None] * 4, {"node": 4}), ("a" * 12 + "bb", {"a": 2, "b": 2})],
    ids=["no zones", "uneven zones"],
)
def test_shards_spread(place_shards, zones, expected):
    nodes = {pod["spec"]["nodeName"] for pod in place_shards(zones)}
    assert len(nodes) == 4
    assert Counter(node.split("-")[2] for node in nodes) == expected


def test_a_shard_leaves_an_unreachable_node(place_shards):
    pod, *_ = place_shards([None] * 5, "--set=nodeLossSeconds=1")
    lost = pod["spec"]["nodeName"]
    set_status("node", lost, conditions=ready("Unknown"))
    until(
        lambda: sum(pod["spec"].get("nodeName", lost) != lost for pod in live_pods()) == 4,
        "every shard to be on another node",
        20,
    )
    assert name_of(pod) in map(name_of, get("pods")), "no kubelet has confirmed its end"


def test_one_shard_is_disrupted_at_a_time(place_shards):
    first, second, *_ = place_shards([None] * 2)
    kubectl("wait", "--for=jsonpath={.status.disruptionsAllowed}=1", "pdb/thresher")
    evict(first)
    with pytest.raises(AssertionError, match="disruption budget"):
        evict(second)


def test_an_upgrade_waits_for_the_old_pod(place_shards):
    place_shards([None] * 2)
    helm_install("--reuse-values", "--set=image.tag=next")
    until(lambda: not live_pods(), "the old pods to be told to stop, with no new ones", 20)
    kubectl("delete", "pods", "--all", "--force")
    assert {pod["spec"]["containers"][0]["image"] for pod in wait_for_pods(4)} == {"thresher:next"}
