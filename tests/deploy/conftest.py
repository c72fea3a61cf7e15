import itertools
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from cluster import apply, control_plane, create, kubectl
from commands import DEPLOY, ROOT, need, require, run

NAMESPACES = (f"test-{number}" for number in itertools.count())


@pytest.fixture(scope="session", autouse=True)
def _path():
    with pytest.MonkeyPatch.context() as patch:
        paths = [os.environ["PATH"], sysconfig.get_path("scripts"), str(ROOT / "build/bin")]
        patch.setenv("PATH", os.pathsep.join(paths))
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The control plane's directory. From here on, kubectl and Helm know no other cluster."""
    need("etcd", "helm", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    directory = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("HELM_")]:
            patch.delenv(name)
        patch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(directory / "cache"))
        with control_plane(directory):
            apply("-f", Path(__file__).with_name("monitoring_crds.yaml"))
            kubectl("wait", "--for=condition=Established", "crd", "--all")
            yield directory


@pytest.fixture
def namespace(cluster):
    """Makes a new namespace, which enforces the restricted profile, the default one."""
    name = next(NAMESPACES)
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    kubectl("config", "set-context", "--current", f"--namespace={name}")
    return name


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    """The files of the shard's image."""
    need("thresher", "ldd", "strip")
    programs = (shutil.which("thresher", path=path) for path in os.get_exec_path())
    # The Python package has a script of the same name.
    compiled = [path for path in programs if path and Path(path).read_bytes()[:4] == b"\x7fELF"]
    require(compiled, "thresher has not been built")
    root = tmp_path_factory.mktemp("image")
    root.chmod(0o755)
    run(DEPLOY / "image/collect.sh", compiled[0], root)
    return root


@pytest.fixture(scope="session")
def _sandbox():
    need("bwrap", "ip")
    require(os.geteuid() == 0, "needs root")
    trial = ["unshare", "--net", "bwrap", "--unshare-user", "--ro-bind", "/", "/", "true"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=10)
    require(result.returncode == 0, f"cannot make namespaces: {result.stderr}")
