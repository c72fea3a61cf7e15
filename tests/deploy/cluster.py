"""A real Kubernetes control plane on loopback. KUBECONFIG says how to reach it."""

import contextlib
import json
import secrets
import socket
import subprocess

from commands import DEPLOY, run, until

CONTROLLERS = [
    "--controllers=deployment,replicaset,job,disruption,serviceaccount",
    "--controllers=nodelifecycle,taint-eviction-controller",
    "--controllers=garbagecollector,pvc-protection",
    "--node-monitor-period=500ms",
]


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(kind, *arguments):
    return json.loads(kubectl("get", kind, *arguments, "--output=json"))["items"]


def apply(*arguments, **options):
    """A warning is an error too, such as that of Pod Security about a pod's template."""
    kubectl("apply", "--validate=strict", "--warnings-as-errors", *arguments, **options)


def create(*objects):
    apply("-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def helm_install(*arguments, **options):
    run("helm", "upgrade", "--install", "thresher", DEPLOY / "chart", *arguments, **options)


def name_of(item):
    return item["metadata"]["name"]


def live_pods():
    return [pod for pod in get("pods") if _is_live(pod)]


def _is_live(pod):
    ended = pod["status"]["phase"] in ("Failed", "Succeeded")
    return not ended and "deletionTimestamp" not in pod["metadata"]


def wait_for_pods(count):
    """The pods that the controllers have made and the API server has admitted."""
    return until(lambda: len(pods := live_pods()) == count and pods, f"{count} pods", 20)


def selected(labels, pods):
    return [pod for pod in pods if labels.items() <= pod["metadata"]["labels"].items()]


def shard_of(pod):
    return pod["metadata"]["labels"]["thresher/shard"]


def set_status(kind, name, **status):
    kubectl("patch", kind, name, "--subresource=status", "--patch", json.dumps({"status": status}))


def evict(pod):
    """As `kubectl drain` does."""
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": pod["metadata"]}
    url = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name_of(pod)}/eviction"
    kubectl("create", "--raw", url, "-f", "-", input=json.dumps(eviction))


def report_exit(pod, code):
    """Says that the pod has ended, and so long ago that its Job's back-off is over."""
    (container,) = pod["spec"]["containers"]
    ended = {"terminated": {"exitCode": code, "finishedAt": "2020-01-01T00:00:00Z"}}
    status = {"name": container["name"], "image": container["image"], "state": ended}
    phase = "Failed" if code else "Succeeded"
    set_status("pod", name_of(pod), phase=phase, containerStatuses=[status])


def port_number(pod, port):
    """The number of a container port that is given by name or by number."""
    (container,) = pod["spec"]["containers"]
    (number,) = (
        entry["containerPort"]
        for entry in container["ports"]
        if port in (entry["name"], entry["containerPort"])
    )
    return number


@contextlib.contextmanager
def control_plane(directory):
    """Writes directory/kubeconfig, which KUBECONFIG must name."""
    store, peer, api = (f"127.0.0.1:{port}" for port in _free_ports(3))
    token = secrets.token_hex(16)
    (directory / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", directory / "accounts.key", "2048")
    server = {"server": f"https://{api}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").touch(0o600)
    (directory / "kubeconfig").write_text(json.dumps(config))

    etcd = [
        f"--listen-client-urls=http://{store}",
        f"--advertise-client-urls=http://{store}",
        f"--listen-peer-urls=http://{peer}",
        f"--initial-advertise-peer-urls=http://{peer}",
        f"--initial-cluster=default=http://{peer}",
    ]
    apiserver = [
        f"--etcd-servers=http://{store}",
        "--bind-address=127.0.0.1",
        f"--secure-port={api.split(':')[1]}",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # Any other refuses to advertise loopback.
        "--service-cluster-ip-range=10.96.0.0/16",
        "--cert-dir=.",
        "--token-auth-file=tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--disable-admission-plugins=TaintNodesByCondition",  # New nodes are usable at once.
    ]
    with _daemon(directory, "etcd", *etcd), _daemon(directory, "kube-apiserver", *apiserver):
        ask = ["kubectl", "get", "--raw=/readyz", "--request-timeout=5s"]
        until(
            lambda: subprocess.run(ask, capture_output=True).returncode == 0,
            f"the API server, whose log is in {directory}",
        )
        with component(directory, "kube-controller-manager", *CONTROLLERS):
            yield


def component(directory, program, *flags):
    common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
    return _daemon(directory, program, *common, *flags)


@contextlib.contextmanager
def _daemon(directory, program, *flags):
    with (directory / f"{program}.log").open("a") as log:
        process = subprocess.Popen([program, *flags], cwd=directory, stdout=log, stderr=log)
    try:
        yield
    finally:
        process.kill()
        process.wait()


def _free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]
