"""What Kubernetes' own Job controller does as the chart's elastic workers end in each way."""

import pytest

from cluster import (
    evict,
    get,
    helm_install,
    kubectl,
    live_pods,
    name_of,
    report_exit,
    selected,
    set_status,
)
from commands import until

pytestmark = pytest.mark.usefixtures("namespace")


def install(*settings):
    helm_install("--set=shards=1,workers.enabled=true", *(f"--set=workers.{s}" for s in settings))


def wait_for_workers(count, other_than=()):
    def find():
        return selected({"app.kubernetes.io/name": "thresher-worker"}, live_pods())

    def are_there():
        names = set(map(name_of, find()))
        return len(names) == count and names.isdisjoint(map(name_of, other_than))

    until(are_there, f"{count} workers", 30)
    return find()


def outcome():
    (job,) = get("jobs")
    conditions = job["status"].get("conditions", [])
    return {each["type"] for each in conditions if each["status"] == "True"} & {
        "Complete",
        "Failed",
    }


def test_drains_use_up_no_retries_and_the_job_completes():
    install("replicas=2", "retries=0")
    workers = wait_for_workers(2)
    for _ in range(2):
        for pod in workers:
            set_status("pod", name_of(pod), phase="Running")
            evict(pod)
            report_exit(pod, 137)  # It was killed at the end of its grace period.
        workers = wait_for_workers(2, other_than=workers)

    report_exit(workers[0], 0)
    kubectl("wait", "--for=jsonpath={.status.succeeded}=1", "jobs", "--all")
    assert not outcome()
    report_exit(workers[1], 0)
    assert until(outcome, "the Job's end") == {"Complete"}
    assert not wait_for_workers(0)


def test_a_failure_uses_up_a_retry_and_sigterm_does_not():
    install("replicas=1", "retries=1")
    workers = wait_for_workers(1)
    for code in (143, 143, 1):
        report_exit(workers[0], code)
        workers = wait_for_workers(1, other_than=workers)
    report_exit(workers[0], 1)
    assert until(outcome, "the Job's end") == {"Failed"}


def test_workers_are_added_and_removed_beside_the_first():
    install("replicas=1")
    (first,) = wait_for_workers(1)
    for count in (3, 1):
        install(f"replicas={count}")
        assert name_of(first) in map(name_of, wait_for_workers(count))


def test_no_workers_suspend_the_job():
    install("replicas=0")
    kubectl("wait", "--for=condition=Suspended", "jobs", "--all")
    assert not wait_for_workers(0)
    install("replicas=2")
    assert len(wait_for_workers(2)) == 2
    install("replicas=0")
    assert not wait_for_workers(0)
    assert not outcome()


def test_more_shards_replace_all_workers():
    install("replicas=2")
    old = wait_for_workers(2)
    helm_install("--reuse-values", "--set=shards=2")
    for pod in wait_for_workers(2, other_than=old):
        servers = {"name": "THRESHER_SERVERS", "value": "thresher-{0..1}:7470"}
        assert servers in pod["spec"]["containers"][0]["env"]


def test_another_image_replaces_the_job():
    install("replicas=2")
    old = wait_for_workers(2)
    install("replicas=2", "image=mine:2")
    new = wait_for_workers(2, other_than=old)
    assert {pod["spec"]["containers"][0]["image"] for pod in new} == {"mine:2"}
    assert len(get("jobs")) == 1
