"""What Kubernetes' own API server and controllers make of the manifests."""

import json
import re
import shutil

import pytest
import yaml

from cluster import (
    apply,
    get,
    helm_install,
    kubectl,
    name_of,
    port_number,
    selected,
    shard_of,
    wait_for_pods,
)
from commands import DEPLOY, ROOT, run_documented

pytestmark = pytest.mark.usefixtures("namespace")

PODS = {"base": 4, "monitoring": 4, "train-cpu": 6, "train-gpu": 6}
PODS |= {"train-embedded": 2, "train-site": 2}


@pytest.mark.parametrize(
    "path", [DEPLOY / "base", *sorted(DEPLOY.glob("overlays/*"))], ids=lambda p: p.name
)
def test_pods_are_admitted(path):
    apply("-k", path)
    for pod in wait_for_pods(PODS[path.name]):
        assert pod["spec"]["enableServiceLinks"] is False
        secrets = [v["secret"]["secretName"] for v in pod["spec"]["volumes"] if "secret" in v]
        is_shard = "thresher/shard" in pod["metadata"]["labels"]
        assert ("thresher-shard-keys" in secrets) == is_shard


def test_an_ordinary_pod_is_not_admitted():
    kubectl("wait", "--for=create", "serviceaccount/default")
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubectl("run", "plain", "--image=thresher")


def test_the_commands_for_two_sites_are_accepted(tmp_path, monkeypatch):
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    for name in ("shard.key", "shard.pub", "worker.key", "worker.pub"):
        (tmp_path / name).write_text(name)
    monkeypatch.setenv("HUB", "192.0.2.1")
    run_documented("helm install", tmp_path, "guide/deploy.md")
    run_documented("thresher-site", tmp_path, "guide/deploy.md")
    pods = wait_for_pods(3)
    (hub,) = (each for each in get("services") if name_of(each) == "thresher-0-external")
    assert [shard_of(pod) for pod in selected(hub["spec"]["selector"], pods)] == ["thresher-0"]
    (site,) = (each for each in get("configmaps") if name_of(each) == "thresher-site")
    assert site["data"]["THRESHER_SERVERS"] == "192.0.2.1:7470"
    container = pods[-1]["spec"]["containers"][0]
    assert container["image"] == "registry.example.com/thresher-train:cpu"
    assert container["envFrom"] == [{"configMapRef": {"name": "thresher-site"}}]


def test_more_shards_leave_the_first_alone():
    helm_install("--set=shards=1")
    (first,) = wait_for_pods(1)
    helm_install("--set=shards=3")
    pods = wait_for_pods(3)
    assert name_of(first) in map(name_of, pods)
    assert {
        name_of(service): [shard_of(pod) for pod in selected(service["spec"]["selector"], pods)]
        for service in get("services")
    } == {f"thresher-{index}": [f"thresher-{index}"] for index in range(3)}
    assert [item["data"] for item in get("configmaps")] == [
        {"THRESHER_SERVERS": "thresher-{0..2}:7470"}
    ]


def test_settings_reach_the_pod():
    direct = {
        "nodeSelector": {"pool": "network"},
        "imagePullSecrets": [{"name": "registry"}],
        "priorityClassName": "system-cluster-critical",
    }
    toleration = {"key": "pool", "operator": "Exists"}
    values = direct | {
        "shards": 1,
        "image": {"repository": "registry.example.com/thresher", "tag": "9"},
        "keysSecret": "mine",
        "extraArgs": ["--max-jobs=8"],
        "tolerations": [toleration],
        "podLabels": {"team": "a"},
        "podAnnotations": {"note": "b"},
        "networkPolicy": {"enabled": False},
        "monitoring": {
            "enabled": True,
            "labels": {"release": "stack"},
            "embedded": {"namespaces": ["training"]},
            "dashboards": {"enabled": False},
        },
    }
    helm_install("--values=-", input=json.dumps(values))
    (pod,) = wait_for_pods(1)
    metadata, spec = pod["metadata"], pod["spec"]
    assert {field: spec[field] for field in direct} == direct
    assert toleration in spec["tolerations"]
    assert spec["containers"][0]["image"] == "registry.example.com/thresher:9"
    assert spec["containers"][0]["args"][-1] == "--max-jobs=8"
    assert spec["volumes"][0]["secret"]["secretName"] == "mine"
    assert (metadata["labels"]["team"], metadata["annotations"]["note"]) == ("a", "b")
    assert not get("configmaps", "-l", "grafana_dashboard")
    assert not get("networkpolicies")
    _, embedded, _ = get("podmonitors,prometheusrules", "-l", "release=stack")
    assert embedded["spec"]["namespaceSelector"] == {"matchNames": ["training"]}


def test_the_network_policy_opens_the_shards_ports():
    apply("-k", DEPLOY / "overlays/train-cpu")
    (policy,) = (item["spec"] for item in get("networkpolicies"))
    shards = selected(policy["podSelector"]["matchLabels"], wait_for_pods(6))
    assert len(shards) == 4
    opened = [port["port"] for rule in policy["ingress"] for port in rule["ports"]]
    assert opened == [port_number(shards[0], name) for name in ("shard", "metrics")]


def test_monitoring_finds_and_labels_every_shard(namespace):
    apply("-k", DEPLOY / "overlays/monitoring")
    apply("-k", DEPLOY / "overlays/train-embedded")
    pods = wait_for_pods(6)

    targets = []
    for monitor in get("podmonitors"):
        (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
        for pod in selected(monitor["spec"]["selector"]["matchLabels"], pods):
            assert port_number(pod, endpoint["port"]) == 7471
            found = {"namespace": namespace, "pod_name": name_of(pod)}
            for label, value in pod["metadata"]["labels"].items():
                found["pod_label_" + re.sub(r"\W", "_", label)] = value
            labels = {
                rule["targetLabel"]: rule.get("replacement")
                or found[rule["sourceLabels"][0].removeprefix("__meta_kubernetes_")]
                for rule in endpoint["relabelings"]
            }
            targets.append((labels["service"], labels["shard"], labels["namespace"]))
    assert targets == [
        *(("thresher", f"thresher-{index}", namespace) for index in range(4)),
        *(("thresher-embedded", name_of(pod), namespace) for pod in pods[4:]),
    ]


def test_alerts_and_dashboards_arrive_unchanged():
    apply("-k", DEPLOY / "overlays/monitoring")
    source = ROOT / "dashboards"
    (rule,) = get("prometheusrules")
    assert rule["spec"] == yaml.safe_load((source / "alerts.yaml").read_text())
    assert {
        name: json.loads(text)
        for item in get("configmaps", "-l", "grafana_dashboard=1")
        for name, text in item["data"].items()
    } == {f"thresher-{path.name}": json.loads(path.read_text()) for path in source.glob("*.json")}
