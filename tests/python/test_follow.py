"""`follow` and `thresher pull`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import ranks
import thresher.torch
from hubs import PROGRAM, Trainer, Varied, eventually, pulled, start_hub
from layouts import make
from models import assert_same_bits
from replicas import SPARSE, Mlp, adamw, attach, batch, train, weights

LOCKSTEP = {"every": 2, "delay": 0, **SPARSE}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with start_hub(tmp_path_factory.mktemp("follow")) as started:
        yield started


@pytest.fixture
def servers():
    with thresher.Server(metrics_listen=None) as a, thresher.Server(metrics_listen=None) as b:
        yield f"{a.address},{b.address}"


def pair(make_model, **options):
    """Two workers."""
    places = [{"world_size": 2, "rank": rank} for rank in range(2)]
    workers = [Trainer(make_model(place["rank"]), **place, **options) for place in places]
    return [each.attached() for each in workers]


def rest(workers):
    """Stops them at one step, and returns that and the shared weights."""
    step = max(each.replica.step for each in workers) // 2 * 2 + 60
    for each in workers:
        each.until = step
    shared = [each.rest_at(step) for each in workers]
    return step, shared[0]


def go_on(workers):
    for each in workers:
        each.until = 10**9


def close(workers):
    for each in [each.end("close") for each in workers]:
        each.join()


def has_reached(follower, step):
    follower.refresh()
    return follower.step == step


@pytest.mark.parametrize("kind", ["fixed", "elastic", "kept"])
def test_a_follower_has_the_shared_weights_for_the_price_of_the_results(hub, servers, kind):
    access = {"url": hub.url} if kind == "kept" else {"servers": servers}
    workers = pair(Varied, job=kind, elastic=kind != "fixed", **access, **LOCKSTEP)
    if kind == "kept":
        access = {"url": hub.printed["follow_url"]}
    model = Varied(7)
    with thresher.torch.follow(model, job=kind, timeout=60, **access) as follower:
        for again in range(3):
            followed, trained = follower.received_bytes, workers[0].replica.received_bytes
            first = follower.step
            step, shared = rest(workers)
            eventually(lambda step=step: has_reached(follower, step))
            assert_same_bits(weights(model), shared)
            assert not follower.refresh()
            if again:
                results = workers[0].replica.received_bytes - trained
                headers = 100 * (step - first) // 2  # A worker's count leaves those out.
                assert follower.received_bytes - followed < results + headers
            go_on(workers)
    close(workers)


@pytest.mark.parametrize("elastic", [False, True])
def test_a_follower_keeps_up_through_a_sync_and_sees_a_kept_end(hub, elastic):
    name = f"sync-{elastic}"
    workers = pair(Varied, job=name, elastic=elastic, url=hub.url, **LOCKSTEP)
    follower = thresher.torch.follow(model := Varied(7), job=name, url=hub.url, timeout=60)
    rest(workers)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: each.replica.sync(), workers))
    go_on(workers)
    eventually(lambda: follower.refresh() and follower.step > workers[0].replica.step - 20)
    synced = follower.step
    eventually(lambda: follower.refresh() and follower.step > synced + 100)
    step, shared = rest(workers)
    eventually(lambda: has_reached(follower, step))
    assert_same_bits(weights(model), shared)

    final, _ = (each.ended() for each in [each.end() for each in workers])
    follower.refresh()
    assert follower.finished == elastic
    assert_same_bits(weights(model), final if elastic else shared)
    follower.close()
    with pytest.raises(thresher.Error, match="closed"):
        follower.refresh()


@pytest.mark.parametrize(
    "options",
    [{"send": "gradients"}, {"topology": "mesh"}, {"pace": "own"}, {"compression": None}],
    ids=str,
)
def test_any_fixed_job_can_be_followed_and_pulled(hub, options):
    name = "-".join(options)
    workers = pair(Mlp, job=name, run="some", url=hub.url, **options)
    with thresher.torch.follow(model := Mlp(7).double(), job=name, url=hub.url) as follower:
        first = follower.step
        eventually(lambda: follower.refresh() and follower.step > first + 50)
    tensors, _ = pulled(hub, name)
    close(workers)
    for copy in (tensors, weights(model.float())):
        assert loss_of(copy) < 0.3 * loss_of(weights(Mlp(0)))


def loss_of(tensors):
    (model := Mlp()).load_state_dict(tensors)
    return model(torch.cat([batch(9, step) for step in range(50)])).item()


def test_a_paused_job_can_be_pulled_from_its_workers(servers, tmp_path):
    workers = pair(Mlp, job="paused", servers=servers, **LOCKSTEP)
    step, shared = rest(workers)
    out = tmp_path / "model.safetensors"
    said = ranks.launch(*PROGRAM[1:], "pull", "paused", "--out", out, "--servers", servers)
    assert f"of step {step}" in said
    assert_same_bits(safetensors.torch.load_file(out), shared)
    close(workers)


def test_frozen_weights_that_are_equal_are_not_fetched(hub):
    def large(seed):
        model = Mlp(seed)
        model.base = nn.Parameter(torch.arange(20_000_000.0), requires_grad=False)
        return model

    worker = Trainer(large(0), url=hub.url, job="frozen", elastic=True).attached()
    with thresher.torch.follow(large(1), job="frozen", url=hub.url) as follower:
        assert follower.received_bytes < 1_000_000
    final = worker.end().ended()
    assert_same_bits(pulled(hub, "frozen")[0], final)


def test_a_model_that_arrives_in_many_parts_is_pulled_whole(hub):
    model = Varied()
    image = torch.randn(300, 20, 30, 40).contiguous(memory_format=torch.channels_last)
    model.wide, model.large_image = nn.Parameter(torch.randn(8_000_001)), nn.Parameter(image)
    model.wide_again = model.wide
    model.wide_narrow = nn.Parameter(torch.randn(5_000_001).bfloat16())
    worker = Trainer(model, url=hub.url, job="large", elastic=True)
    worker.until = 5
    final = worker.attached().end().ended()
    assert_same_bits(pulled(hub, "large")[0], final)


def trains_as_site(rank, kind, url, directory):
    model = Mlp()
    model.layers[0].requires_grad_(False)
    model, rows = make(kind, model=model)
    replica = attach(model, optimizer := adamw(model), url=url, job=kind, elastic=True)
    seen = torch.tensor(0)
    while not seen:
        train(model, optimizer, 0, [replica.step], rows)
        dist.all_reduce(seen.fill_((directory / "seen").exists()))
        time.sleep(0.005)
    replica.finish()
    return weights(model)


def follows_as_site(rank, kind, url):
    model, _ = make("fsdp", seed=5)
    with thresher.torch.follow(model, job=kind, url=url):
        return weights(model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "tp"])
def test_a_site_gives_whole_tensors(hub, tmp_path, kind):
    with ThreadPoolExecutor(1) as pool:
        site = pool.submit(ranks.run, trains_as_site, 2, kind, hub.url, tmp_path)
        try:
            eventually(lambda: site.done() or hub.job(kind).get("kept"), 120)
            Mlp().load_state_dict(pulled(hub, kind)[0])
        finally:
            (tmp_path / "seen").touch()
        final, _ = site.result()
    assert_same_bits(pulled(hub, kind)[0], final)
    if kind == "tp":
        assert_same_bits(ranks.run(follows_as_site, 3, kind, hub.url)[0], final)


def test_what_cannot_be_followed_is_named(hub, servers, tmp_path):
    with pytest.raises(thresher.Error, match="'absent': it does not exist") as raised:
        thresher.torch.follow(Mlp(), job="absent", url=hub.url, timeout=0.3)
    assert raised.value.cause == "no_such_job"
    assert hub.job("absent") == {}
    (out := tmp_path / "model.safetensors").write_text("earlier")
    failed = hub.run("pull", "absent", "--out", str(out), "--timeout=0.3")
    assert (failed.returncode, out.read_text()) == (1, "earlier")
    assert "does not exist" in failed.stderr

    worker = Trainer(Mlp(), job="there", url=hub.url, elastic=True).attached()
    with pytest.raises(ValueError, match="'empty' is only in this model"):
        thresher.torch.follow(Varied(), job="there", url=hub.url)
    wider = Mlp()
    wider.layers[4] = nn.Linear(21, 2)
    with pytest.raises(ValueError, match=r"shape \(2, 21\), and \(1, 21\) in the job"):
        thresher.torch.follow(wider, job="there", url=hub.url)
    assert "cannot write" in hub.run("pull", "there", "--out", str(tmp_path / "no" / "x")).stderr
    assert "name of a file" in hub.run("pull", "there", "--out", str(tmp_path)).stderr
    worker.end("close").ended()

    with thresher.Client(servers=servers, tensors={"g": 100}, job="plain") as client:
        client.all_reduce(torch.ones(100))
        with pytest.raises(thresher.Error, match="only averages gradients"):
            thresher.torch.follow(Mlp(), job="plain", servers=servers)
