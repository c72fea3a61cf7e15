"""A stand-in for the kubelet and cluster DNS: runs the API server's pods under bubblewrap."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from cluster import get, live_pods, name_of, port_number, selected
from commands import run

FETCH = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=10)
try:
    connection.request("GET", sys.argv[2])
    response = connection.getresponse()
    print(response.status, response.read().decode())
except OSError as error:
    print(0, error)
"""


@dataclass
class Image:
    files: dict  # From a path in the container to one here.
    entrypoint: list = field(default_factory=list)
    environment: dict = field(default_factory=dict)
    workdir: str = "/"


class Pod:
    """A pod with one container."""

    def __init__(self, manifest, host, directory):
        self.manifest, self.host, self.directory = manifest, host, directory
        self.name = name_of(manifest)
        self.spec = manifest["spec"]
        (self.container,) = self.spec["containers"]
        manifest["status"]["podIP"] = host.address
        directory.mkdir()

    def write_volumes(self, secrets):
        for volume in self.spec["volumes"]:
            directory = self.directory / volume["name"]
            if (claim := volume.get("persistentVolumeClaim")) and not directory.exists():
                # Beside the pods' directories, so that the next pod finds it again.
                lasting = self.directory.with_name(f"claim-{claim['claimName']}")
                lasting.mkdir(exist_ok=True)
                directory.symlink_to(lasting)
            directory.mkdir(exist_ok=True)
            if secret := volume.get("secret"):
                # Here the files are the user's own. In a cluster they are root's.
                assert "fsGroup" in self.spec["securityContext"] or secret["defaultMode"] & 0o004
                for name, content in secrets[secret["secretName"]].items():
                    (directory / "..new").write_bytes(base64.b64decode(content))
                    (directory / "..new").replace(directory / name)

    def start(self, image, config_maps, etc_hosts, more_args):
        context = self.spec["securityContext"]
        mounts = [(path, "--ro-bind", source) for path, source in image.files.items()]
        mounts.append(("/etc/hosts", "--ro-bind", etc_hosts))
        for mount in self.container["volumeMounts"]:
            flag = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts.append((mount["mountPath"], flag, self.directory / mount["name"]))

        command = ["--die-with-parent", "--proc", "/proc"]
        command += ["--dev", "/dev", "--unshare-pid", "--as-pid-1", "--cap-drop", "ALL"]
        command += ["--unshare-uts", "--hostname", self.spec.get("hostname", self.name)]
        command += ["--unshare-user", "--uid", context["runAsUser"], "--gid", context["runAsGroup"]]
        for path, flag, source in sorted(mounts):
            command += [flag, source, path]
        if self.container["securityContext"]["readOnlyRootFilesystem"]:
            command += ["--remount-ro", "/"]
        command += ["--chdir", image.workdir, "--clearenv"]
        for name, value in (image.environment | self._environment(config_maps)).items():
            command += ["--setenv", name, value]
        command += [*self.container.get("command", image.entrypoint), *self.container["args"]]
        with (self.directory / "log").open("w") as log, (self.directory / "info").open("w") as info:
            command = [*self.host.prefix, "bwrap", "--info-fd", info.fileno(), *command, *more_args]
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, pass_fds=[info.fileno()]
            )

    def _environment(self, config_maps):
        environment = {}
        for source in self.container.get("envFrom", []):
            environment |= config_maps[source["configMapRef"]["name"]]
        for variable in self.container.get("env", []):
            value = variable.get("value")
            if value is None:
                path = variable["valueFrom"]["fieldRef"]["fieldPath"]
                part, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.+)'\])?", path).groups()
                value = self.manifest[part][name][key] if key else self.manifest[part][name]
            environment[variable["name"]] = value
        return environment

    def terminate(self):
        os.kill(json.loads((self.directory / "info").read_text())["child-pid"], signal.SIGTERM)

    def log(self):
        return (self.directory / "log").read_text()

    def fetch(self, port, path):
        """The HTTP status, which is 0 if nothing answers, and the body."""
        address = f"{self.host.address}:{port_number(self.manifest, port)}"
        output = run(*self.host.prefix, sys.executable, "-I", "-S", "-c", FETCH, address, path)
        status, _, body = output.partition(" ")
        return int(status), body

    def probe(self, kind):
        request = self.container[kind]["httpGet"]
        return self.fetch(request["port"], request["path"])[0]


class Kubelet:
    def __init__(self, images, hosts, directory):
        self.images, self.directory = images, directory
        self.pods = {}
        self._free_hosts, self._hosts = list(hosts), {}

    def sync(self, training_args=()):
        """Stops the pods that have gone, updates Secrets' files, and starts the new pods."""
        wanted = {name_of(pod): pod for pod in live_pods()}
        gone = [pod for name, pod in self.pods.items() if name not in wanted]
        for pod in gone:
            pod.terminate()
        for pod in gone:
            code = pod.process.wait(pod.spec["terminationGracePeriodSeconds"])
            # A Job would count a worker that exits with 0 as finished.
            assert code == (0 if pod.container["name"] == "shard" else 143), pod.log()
            del self.pods[pod.name]

        new = [
            Pod(manifest, self._host(manifest), self.directory / name)
            for name, manifest in wanted.items()
            if name not in self.pods
        ]
        secrets, config_maps = (
            {name_of(item): item["data"] for item in get(kind)}
            for kind in ("secrets", "configmaps")
        )
        pods = [*self.pods.values(), *new]
        (self.directory / "hosts").write_text("".join(_names([pod.manifest for pod in pods])))
        for pod in pods:
            pod.write_volumes(secrets)
        for pod in new:
            image = self.images[pod.container["image"].partition(":")[0]]
            more_args = training_args if pod.container["name"] == "train" else ()
            pod.start(image, config_maps, self.directory / "hosts", more_args)
            self.pods[pod.name] = pod

    def running(self, container):
        """The pods with a container of that name, in the order of their names."""
        return [pod for _, pod in sorted(self.pods.items()) if pod.container["name"] == container]

    def close(self):
        for pod in self.pods.values():
            pod.process.kill()
            pod.process.wait()
            print(f"--- {pod.name}\n{pod.log()}")

    def _host(self, manifest):
        """A shard keeps its address when it is replaced, as its Service does."""
        name = manifest["metadata"]["labels"].get("thresher/shard", name_of(manifest))
        if name not in self._hosts:
            self._hosts[name] = self._free_hosts.pop()
        return self._hosts[name]


def _names(pods):
    """The lines of /etc/hosts. A Service's name leads straight to its pod."""
    yield "127.0.0.1 localhost\n"
    for service in get("services"):
        name, spec = name_of(service), service["spec"]
        behind = selected(spec["selector"], pods)
        if spec["clusterIP"] == "None":
            for pod in behind:
                hostname, subdomain = pod["spec"]["hostname"], pod["spec"]["subdomain"]
                assert subdomain == name
                yield f"{pod['status']['podIP']} {hostname}.{name} {hostname}\n"
        else:
            (pod,), (port,) = behind, spec["ports"]
            assert port_number(pod, port["targetPort"]) == port["port"]
            yield f"{pod['status']['podIP']} {name}\n"


def python_files():
    """What this Python needs of this machine, as `Image.files`."""
    paths = ["/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", sys.prefix]
    paths += [sys.base_prefix, *sys.path]
    paths = {str(Path(path).absolute()) for path in paths if Path(path).exists()}
    return {path: path for path in paths if not any(path.startswith(f"{p}/") for p in paths)}
