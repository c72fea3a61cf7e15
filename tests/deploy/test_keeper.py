"""The keeper's volume and connections, and the Services for workers outside the cluster."""

import json

import pytest

from cluster import get, helm_install, name_of, port_number, selected, shard_of, wait_for_pods
from commands import run, until

pytestmark = pytest.mark.usefixtures("namespace")


def install(**values):
    helm_install("--values=-", input=json.dumps(values))


def claims_of(pod):
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"])
    return [claim["claimName"] for claim in claims if claim]


def admits(direction, pod, peer, port):
    """Whether the policies let the pod have that TCP connection. A peer of None is not a pod."""

    def has_port(rule):
        ports = (entry for entry in rule["ports"] if entry["protocol"] == "TCP")
        return any(entry["port"] <= port <= entry.get("endPort", entry["port"]) for entry in ports)

    def has_peer(rule):
        peers = rule.get("from" if direction == "ingress" else "to")
        if peers is None:
            return True
        selectors = (entry["podSelector"] for entry in peers if "podSelector" in entry)
        return peer and any(selected(each.get("matchLabels", {}), [peer]) for each in selectors)

    policies = (item["spec"] for item in get("networkpolicies"))
    policies = [spec for spec in policies if selected(spec["podSelector"]["matchLabels"], [pod])]
    assert any(direction.title() in spec["policyTypes"] for spec in policies)
    rules = (rule for spec in policies for rule in spec.get(direction, []))
    return any(has_port(rule) and has_peer(rule) for rule in rules)


def test_only_the_first_shard_keeps():
    more = {"limits": {"memory": "9Gi"}}
    install(shards=2, keeper={"enabled": True, "storageClassName": "fast", "resources": more})
    pods = wait_for_pods(2)
    (claim,) = get("persistentvolumeclaims")
    assert claim["spec"]["storageClassName"] == "fast"
    assert list(map(claims_of, pods)) == [[name_of(claim)], []]

    first, second = (pod["spec"]["containers"][0] for pod in pods)
    assert not any(flag.startswith("--keep") for flag in second["args"])
    assert first["resources"] == second["resources"] | more != second["resources"]


def test_turning_the_keeper_on_restarts_only_its_shard():
    install(shards=2)
    _, second = wait_for_pods(2)
    install(shards=2, keeper={"enabled": True})
    until(lambda: claims_of(wait_for_pods(2)[0]), "the first shard to be replaced")
    assert name_of(wait_for_pods(2)[1]) == name_of(second)


def test_the_volume_outlives_the_keeper_and_the_release():
    def claim():
        (item,) = get("persistentvolumeclaims")
        return item["metadata"]["uid"], item["metadata"].get("deletionTimestamp")

    install(shards=1, keeper={"enabled": True})
    before = claim()
    install(shards=1, keeper={"enabled": False})
    install(shards=1, keeper={"enabled": True})
    run("helm", "uninstall", "thresher")
    assert claim() == before
    install(shards=1, keeper={"enabled": True})
    assert claim() == before


def test_the_keeper_takes_an_existing_claim():
    install(shards=1, keeper={"enabled": True, "existingClaim": "mine"})
    assert list(map(claims_of, wait_for_pods(1))) == [["mine"]]
    assert not get("persistentvolumeclaims")


def test_only_the_keeper_may_connect_and_only_to_shards_and_dns():
    others = [{"podSelector": {"matchLabels": {"team": "a"}}}]
    install(shards=2, keeper={"enabled": True}, networkPolicy={"workers": others})
    keeper, other = wait_for_pods(2)
    for shard in (keeper, other):
        assert admits("egress", keeper, shard, 7470)
        assert admits("ingress", shard, keeper, 7470)
    assert admits("egress", keeper, None, 53)
    assert not admits("egress", keeper, None, 7470)
    assert not admits("egress", other, keeper, 7470)
    assert not admits("ingress", keeper, other, 7470)
    assert not admits("ingress", keeper, None, 7470)


def test_each_shard_gets_a_load_balancer():
    external = {"enabled": True, "sourceRanges": ["192.0.2.0/24"], "annotations": {"a": "b"}}
    install(shards=2, external=external)
    pods = wait_for_pods(2)
    services = get("services", "--field-selector=spec.type=LoadBalancer")
    for pod, service in zip(pods, services, strict=True):
        spec = service["spec"]
        assert name_of(service) == f"{shard_of(pod)}-external"
        assert selected(spec["selector"], pods) == [pod]
        assert [port_number(pod, port["targetPort"]) for port in spec["ports"]] == [7470]
        assert spec["loadBalancerSourceRanges"] == ["192.0.2.0/24"]
        assert service["metadata"]["annotations"]["a"] == "b"
        assert admits("ingress", pod, None, 7470)
        assert not admits("ingress", pod, None, 7471)


def test_pods_and_the_keeper_can_use_the_outside_addresses():
    servers = "192.0.2.1:{30070..30071}"
    external = {"enabled": True, "type": "NodePort", "firstNodePort": 30070, "servers": servers}
    install(shards=2, keeper={"enabled": True}, external=external)
    services = get("services", "--field-selector=spec.type=NodePort")
    assert [item["spec"]["ports"][0]["nodePort"] for item in services] == [30070, 30071]
    assert [item["data"] for item in get("configmaps")] == [{"THRESHER_SERVERS": servers}]
    keeper, _ = wait_for_pods(2)
    reached = [port for port in range(30069, 30073) if admits("egress", keeper, None, port)]
    assert reached == [30070, 30071]
