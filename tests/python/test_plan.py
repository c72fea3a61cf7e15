"""thresher plan."""

import inspect
import subprocess
import sys

import pytest

import thresher.torch
from bench.exchange.forecast import forecast

JOB = {"parameters": 1e8, "workers": 8, "megabits": 1000, "round_trip_ms": 0}


def plan(*flags):
    command = [sys.executable, "-m", "thresher", "plan", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_ring_is_hidden_behind_backward_as_far_as_it_fits():
    ring_ms = 2 * 7 / 8 * 400 / 125 * 1514 / 1448 * 1e3
    assert forecast(**JOB)["all_reduce_step_ms"] == pytest.approx(ring_ms)
    assert forecast(**JOB, compute_ms=300)["all_reduce_step_ms"] == pytest.approx(ring_ms + 100)
    assert forecast(**JOB, compute_ms=9000)["all_reduce_step_ms"] == 9000


def test_a_sparse_step_takes_two_round_trips_and_a_dense_one_takes_one():
    for density, trips in ((0.01, 2), (1, 1)):
        near, far = (forecast(**JOB | {"round_trip_ms": ms}, density=density) for ms in (0, 30))
        assert far["step_ms"] - near["step_ms"] == pytest.approx(30 * trips, abs=0.01)


def test_a_long_link_carries_no_more_than_the_windows_of_its_lanes():
    def exchange_ms(megabits):
        far = {"megabits": megabits, "round_trip_ms": 1000, "workers": 1}
        return forecast(**JOB | far, density=1, shards=1)["exchange_ms"]

    assert exchange_ms(100) > 1.5 * exchange_ms(300)
    assert exchange_ms(500) == exchange_ms(10_000)


def test_the_default_format_is_the_hooks():
    compression = inspect.signature(thresher.torch.register).parameters["compression"].default
    assert forecast(**JOB) == forecast(**JOB, compression=compression)
    assert forecast(**JOB, wire="fp32")["density"] == forecast(**JOB)["density"]


@pytest.mark.parametrize(("values", "chunk_bytes"), [(1 << 18, 64 << 10), (1 << 24, 256 << 10)])
def test_the_means_lag_by_a_chunk_of_the_clients_length(values, chunk_bytes):
    job = {"parameters": values, "workers": 1, "shards": 1, "density": 1, "wire": "fp32"}
    slow, fast = (forecast(**job, megabits=rate)["exchange_ms"] for rate in (1, 2))
    link_ms = (4 * values + chunk_bytes) / 125 * 1514 / 1448
    assert 2 * (slow - fast) == pytest.approx(link_ms, abs=0.01)


def test_shards_that_are_the_bottleneck_are_asked_for():
    slow = JOB | {"shard_megabits": 10}
    one, two = (forecast(**slow, shards=count) for count in (1, 2))
    assert one["exchange_ms"] / two["exchange_ms"] == pytest.approx(2, rel=0.05)
    assert one["shards_needed"] == 8
    assert forecast(**slow, compute_ms=1e7)["shards_needed"] == 1


def test_it_says_when_all_reduce_wins():
    job = ["--parameters", "1e8", "--compute-ms", "200"]
    assert "all-reduce would win" in plan(*job, "--megabits", "100000").stdout
    slow = plan(*job, "--megabits", "1000").stdout
    assert "speed-up" in slow
    assert "would win" not in slow


@pytest.mark.parametrize(
    ("flag", "value"),
    [("megabits", "0"), ("density", "5"), ("compute-ms", "nan"), ("workers", "0"), ("wire", "x")],
)
def test_a_bad_flag_is_named(flag, value):
    result = plan("--parameters", "1e6", f"--{flag}", value)
    assert result.returncode == 2
    assert flag in result.stderr


def test_sizes_may_have_a_suffix():
    for text, number in (("7B", 7e9), ("124M", 124e6), ("1.5b", 1.5e9), ("350k", 350e3)):
        assert forecast(parameters=text) == forecast(parameters=number)
    assert "parameters" in plan("--parameters", "7GB").stderr


def test_a_missing_compute_time_is_pointed_out():
    assert "No --compute-ms" in plan("--parameters", "1M").stdout
    assert "No --compute-ms" in plan("--parameters", "1M", "--json").stderr
    assert "No --compute-ms" not in plan("--parameters", "1M", "--compute-ms", "0").stdout


def test_compression_picks_what_the_client_picks():
    planned = forecast(parameters=1e6, workers=4, shards=1, compression=150)
    with (
        thresher.Server(metrics_listen=None) as shard,
        thresher.Client(
            servers=shard.address, tensors={"v": 10**6}, world_size=4, compression=150
        ) as client,
    ):
        assert (planned["grain"], planned["wire"]) == (client.grain, client.wire)
        assert planned["density"] == pytest.approx(client.density, rel=0.01)
    assert 150 <= 8e6 / planned["bytes_per_worker"] < 180
    clash = plan("--parameters", "1M", "--compression", "150", "--density", "0.1")
    assert clash.returncode == 2
    assert "excludes" in clash.stderr


def test_the_verdict_counts_a_ring_in_16_bits_and_the_extra_steps():
    sparse, denser, dense = (forecast(**JOB, density=each) for each in (0.01, 0.05, 1))
    assert sparse["all_reduce_16_bit_step_ms"] == pytest.approx(sparse["all_reduce_step_ms"] / 2)
    assert sparse["extra_steps"] > denser["extra_steps"] > dense["extra_steps"] == 0
    expected = sparse["speed_up_16_bit"] / (1 + sparse["extra_steps"])
    assert sparse["speed_up_to_loss"] == pytest.approx(expected, rel=0.01)


def test_later_updates_take_more_steps():
    job = {"parameters": "1M", "send": "updates", "density": 0.3, "every": 8}
    prompt, late = (forecast(**job, delay=delay)["extra_steps"] for delay in (0, 8))
    assert late - prompt == pytest.approx(0.1, abs=0.002)


def test_a_delay_hides_updates_as_far_as_it_reaches():
    job = {"parameters": "100M", "compute_ms": 200, "megabits": 100, "send": "updates", "every": 8}
    none, some, enough = (forecast(**job, delay=delay) for delay in (0, 1, 8))
    assert none["hidden"] == 0 < some["hidden"] < enough["hidden"] < 1
    assert some["hidden"] * some["exchange_ms"] == pytest.approx(200, rel=0.01)
    for each in (none, some, enough):
        exposed = (1 - each["hidden"]) * each["exchange_ms"]
        assert each["step_ms"] == pytest.approx(200 + exposed / 8, rel=0.01)
    assert enough["steps_ahead"] == pytest.approx(none["steps_ahead"] + 8, abs=0.1)
    assert 200 <= 8e8 / none["bytes_per_worker"] < 240
    assert "need --send updates" in plan("--parameters", "1M", "--delay", "1").stderr
    assert "delay is 9" in plan("--parameters", "1M", "--send", "updates", "--delay", "9").stderr


def test_a_mixed_fleet_gets_the_density_that_its_links_afford():
    fleet = {"parameters": 1e8, "compute_ms": 1000, "speeds": "1,0.5,0.25,0.25"}
    fleet |= {"shard_megabits": 10_000, "round_trip_ms": 50}
    slow, faster, fastest = (forecast(**fleet, megabits=each) for each in (10, 20, 1000))
    assert faster["density"] == pytest.approx(2 * slow["density"], rel=0.2)
    assert fastest["density"] == 0.25
    assert [each["share"] for each in slow["ranks"]] == [0.5, 0.25, 0.125, 0.125]
    assert slow["round_steps"] == 2
    assert slow["megabits"] < 10
    assert 1.8 < slow["speed_up"] < 2
