"""The commands of docs/guide/machines.md, as they are written."""

import contextlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch

from ranks import need_namespaces, with_commands
from testbed.hosts import hosts
from transformer import Transformer

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guide/machines.md").read_text()


@pytest.mark.slow
def test_sites_that_only_connect_outwards_train_at_a_hub(tmp_path):
    need_namespaces()
    on_hub, on_one_node, anywhere, on_two = re.findall(r"^```sh\n(.*?)^```", PAGE, re.S | re.M)
    scripts = {
        "a": on_one_node,
        "b0": f"NODE=0 FIRST=b0\n{on_two}",
        "b1": f"NODE=1 FIRST=b0\n{on_two}",
    }
    environment = with_commands(tmp_path)

    def start(name, commands):
        # `ip netns exec` gives the command mounts of its own.
        script = f"mount --bind {tmp_path}/hosts /etc/hosts\n{commands}"
        process = subprocess.Popen(
            [*machines[name].prefix, "bash", "-ec", script],
            cwd=tmp_path / name,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        return process

    with hosts(4) as made, contextlib.ExitStack() as cleanup:
        machines = dict(zip(["hub", *scripts], made, strict=True))
        machines["a"].refuse_connections()
        machines["b0"].refuse_connections(machines["b1"])
        machines["b1"].refuse_connections(machines["b0"])
        names = "".join(f"{host.address} {name}\n" for name, host in machines.items())
        (tmp_path / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{names}")
        for name in machines:
            (tmp_path / name).mkdir()
            for entry in ("examples", "README.md"):
                (tmp_path / name / entry).symlink_to(ROOT / entry)
        export = next(line for line in start("hub", on_hub).stdout if line.startswith("export"))
        running = {name: start(name, export + script) for name, script in scripts.items()}
        printed = {name: each.communicate(timeout=600)[0] for name, each in running.items()}
        assert [each.returncode for each in running.values()] == [0] * 3, printed
        said = start("a", export + anywhere).communicate(timeout=60)[0]
        shown = start("hub", "curl --silent --noproxy '*' http://127.0.0.1:7471/jobs.json")
        [job] = json.loads(shown.communicate(timeout=60)[0])["jobs"]

    assert {each["member"] for each in job["events"] if each["kind"] == "joined"} == {0, 1}
    first, second = (re.search(r"validation loss (.*)", printed[name])[1] for name in ("a", "b0"))
    assert first == second
    assert float(first) < 4  # Guessing gives 5.5.
    assert "final weights of job 'first', of step 100" in said
    Transformer().load_state_dict(safetensors.torch.load_file(tmp_path / "a/model.safetensors"))
