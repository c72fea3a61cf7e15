"""thresher.Replica on plain arrays, with a thread for each worker."""

import contextlib
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import thresher
from replicas import EXACT, SPARSE, in_threads

SIZES = {"w": 3001, "empty": 0, "b": 102}
SAMPLE = Path(__file__).parents[1] / "data" / "replica_state_v1.pt"


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(thresher.Server(metrics_listen=None)) for _ in range(2)]

        def connect(weights, rank=0, world_size=1, num_shards=2, **options):
            options = {"timeout": 60, "close_timeout": 0, **options}
            servers = [each.address for each in shards[:num_shards]]
            replica = thresher.Replica(
                weights, servers=servers, rank=rank, world_size=world_size, **options
            )
            return stack.enter_context(replica)

        yield connect


def noise(seed, scale=1.0):
    random = np.random.default_rng(seed)
    return {name: scale * random.standard_normal(size, "f") for name, size in SIZES.items()}


def flat(arrays):
    return np.concatenate([np.asarray(arrays[name]) for name in SIZES])


def change(rank, step):
    return noise(1000 * rank + step + 1, 0.01)


def train(replica, weights, steps):
    for step in range(replica.step, steps):
        for name, each in change(replica.member, step).items():
            weights[name] += each
        assert replica.after_step()


def shared(replica, weights):
    with replica.shared_weights():
        return flat(weights)


def unsent(state):
    return flat(state["residuals"]) + flat(state["weights"]) - flat(state["base"])


@pytest.mark.parametrize(
    "options",
    [
        {**SPARSE, "delay": 0},
        {**SPARSE, "delay": 3, "look_ahead": 1},
        {"density": 0.05, "every": 1, "look_ahead": 0},
        {"density": 0.05, "method": "deft"},
        {"density": 0.05, "method": "importance"},
        {"density": 0.05, "method": "spardl", "delay": 1},
        {"density": 0.05, "method": "topk", "topology": "mesh"},
    ],
    ids=str,
)
def test_shared_weights_have_the_same_bits_and_mass_is_conserved(connect, options):
    # The rounding of a mean is lost, so only with fp32 is the balance exact.
    options = {"every": 3, "outer_lr": 1, **options, "wire": "fp32"}

    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 3, **options)
        train(replica, weights, 20)
        state, theta = replica.state_dict(), shared(replica, weights)
        replica.finish()
        return state, theta, flat(weights)

    states, thetas, finals = zip(*in_threads(work, 3), strict=True)
    assert all(each.tobytes() == thetas[0].tobytes() for each in thetas)
    assert all(each.tobytes() == finals[0].tobytes() for each in finals)
    fed = sum(flat(change(rank, step)) for rank in range(3) for step in range(20)) / 3
    held = sum(map(unsent, states)) / 3
    assert np.abs(held).max() > 0.01
    assert np.abs(thetas[0] - flat(noise(0))).max() > 0.01
    np.testing.assert_allclose(thetas[0] - flat(noise(0)) + held, fed, atol=1e-5)


def test_a_result_is_applied_after_the_delay_with_the_look_ahead(connect):
    weights = np.zeros(4, "f")
    options = {"every": 3, "delay": 2, "look_ahead": 0.5, "outer_lr": 2, "wire": "fp32"}
    replica = connect(weights, num_shards=1, density=0.25, **options)
    seen = []
    for _ in range(5):
        weights += [1, 4, 2, -1]
        replica.after_step()
        seen.append(weights.tolist())
    # The exchange begins after three steps, and leaves half of their change in the weights.
    assert seen[3] == [1.5 + 1, 6 + 4, 3 + 2, -1.5 - 1]
    # The second value's 12 was sent. The others keep half of theirs, and all keep two new steps.
    assert seen[4] == [1.5 + 2, 2 * 12 + 8, 3 + 4, -1.5 - 2]
    with replica.shared_weights():
        assert weights.tolist() == [0, 24, 0, 0]
    assert weights.tolist() == seen[4]
    for _ in range(3):
        weights += [1, 4, 2, -1]
        replica.after_step()
    assert replica.stats.distance == pytest.approx(np.linalg.norm([4.5, 12, 9, -4.5]) / 24)


@pytest.mark.parametrize("delay", [0, 1])
def test_decay_shrinks_the_unsent_change_but_not_the_latest_steps(connect, delay):
    weights = np.zeros(4, "f")
    options = {"every": 2, "delay": delay, "look_ahead": 1, "decay": 0.25, "wire": "fp32"}
    replica = connect(weights, num_shards=1, density=0.25, trend=0, **options)
    step = np.array([1, 8, 2, -1], "f")
    for _ in range(4 + delay):
        weights += step
        replica.after_step()
    assert (weights - delay * step).tolist() == [1.5 + 2, 16 + 16, 3 + 4, -1.5 - 2]


def test_what_decays_ends_at_zero(connect):
    weights = np.zeros(4, "f")
    replica = connect(weights, num_shards=1, density=0.25, delay=0, decay=0.25, wire="fp32")
    weights += [0, 8, 2, 1]
    for _ in range(2 * 300):
        weights[0] += 1
        replica.after_step()
    assert replica.state_dict()["residuals"]["0"].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("every", [1, 25])
def test_the_trend_builds_up_over_about_a_hundred_steps_and_stops_with_the_change(connect, every):
    weights = np.zeros(1, "f")
    replica = connect(weights, num_shards=1, every=every, delay=0, outer_lr=2, trend=3, **EXACT)
    seen = [0.0]
    for _ in range(1000):
        weights += 1
        replica.after_step()
        seen.append(float(weights[0]))
    speeds = np.diff(seen[::every]) / every
    at_once = (every / (100 + every)) ** 2
    grown = 1 - (1 - at_once) * (1 + every / 100) ** (-100 / every)
    assert speeds[100 // every] == pytest.approx(2 + 6 * grown, rel=1e-4)
    assert speeds[-1] == pytest.approx(2 + 6, rel=1e-3)
    for _ in range(100):
        replica.after_step()
    assert weights[0] == seen[-1]


def test_changes_too_small_for_the_unsent_changes_bf16_still_add_up(connect):
    weights = np.zeros(2, "f")
    replica = connect(weights, num_shards=1, density=0.5, grain=1, outer_lr=1)
    weights[1] = 1
    for _ in range(1000):
        weights += [10, 1e-4]
        replica.after_step()
    state = replica.state_dict()
    residual, own, base = (state[key]["0"][1] for key in ("residuals", "weights", "base"))
    assert state["shared"]["0"][1] == 0
    assert residual + own - base == pytest.approx(1.1, abs=1e-4)


@pytest.mark.parametrize("rate", [1e-2, 1e-3])
def test_a_tensor_with_a_low_rate_reaches_the_shared_weights_during_training(connect, rate):
    weights = {"fast": np.zeros(60_000, "f"), "slow": np.zeros(20_000, "f")}
    replica = connect(weights, density=0.07, grain=4, wire="int2", outer_lr=1)
    random = np.random.default_rng(0)
    drift = {name: random.standard_normal(len(each), "f") for name, each in weights.items()}
    for _ in range(400):
        weights["fast"] += drift["fast"]
        weights["slow"] += rate * drift["slow"]
        replica.after_step()
    with replica.shared_weights():
        shares = {name: weights[name] @ each / (400 * each @ each) for name, each in drift.items()}
    assert shares["fast"] > 0.9
    assert shares["slow"] > 0.75 * rate


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("delay", [0, 1])
def test_rounding_of_narrow_weights_is_not_counted_as_change(connect, dtype, delay):
    weights = torch.ones(1000, dtype=dtype)
    options = {"every": 2, "delay": delay, "look_ahead": 0.3, "outer_lr": 1}
    replica = connect(weights, density=0.01, wire="fp32", **options)
    weights += torch.linspace(0.1, 0.5, 1000)
    fed = weights.float().numpy().copy()
    for _ in range(41):
        replica.after_step()
    state = replica.state_dict()
    assert 0 < np.count_nonzero(state["residuals"]["0"]) < 1000
    assert (state["weights"]["0"] == state["base"]["0"]).all()
    np.testing.assert_allclose(state["shared"]["0"] + state["residuals"]["0"], fed, rtol=1e-6)


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_change_that_is_not_finite_sends_its_worker_back(connect, capfd, bad, delay):
    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 2, every=4, delay=delay, **SPARSE)
        train(replica, weights, 5)  # With a delay, an exchange is under way.
        weights["b"][7] = bad if rank == 1 else 0
        kept = [replica.after_step() for _ in range(3)]
        assert kept == [True, True, rank == 0]
        assert np.isfinite(flat(weights)).all()
        train(replica, weights, 16)
        replica.finish()
        return flat(weights)

    first, second = in_threads(work, 2)
    assert np.isfinite(first).all()
    assert (first == second).all()
    assert "rank 1 hold Inf or NaN, so it has gone back" in capfd.readouterr().err


def test_equal_weights_are_not_sent_and_others_become_rank_0s(connect, capfd):
    size = 2_500_003  # More than one round takes.

    def start(rank, seed):
        weights = torch.randn(size, generator=torch.Generator().manual_seed(seed))
        replica = connect({"w": weights, "h": weights[:5].half()}, rank, 3, job=f"{seeds}")
        return weights, replica.sent_bytes, replica.received_bytes

    seeds = [0, 0, 0]
    equal = in_threads(lambda rank: start(rank, seeds[rank]), 3)
    assert max(sent + received for _, sent, received in equal) < 2000
    assert capfd.readouterr().err == ""
    seeds = [0, 1, 1]
    weights, sent, received = zip(*in_threads(lambda r: start(r, seeds[r]), 3), strict=True)
    assert all(torch.equal(each, equal[0][0]) for each in weights)
    for count in (sent[0], received[1], received[2]):
        assert count == pytest.approx(4 * size, rel=0.001)
    assert max(received[0], sent[1], sent[2]) < 2000
    assert "rank 2 is getting rank 0's: 10.0 of 10.0 MB" in capfd.readouterr().err


@pytest.mark.parametrize("send", ["updates", "gradients"])
def test_workers_may_take_unequal_numbers_of_steps(connect, send):
    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 3, send=send, **SPARSE)
        for step in range([0, 23, 10][rank]):
            steps = change(rank, step)
            if send == "gradients":
                replica.before_step(steps)
            for name in weights:
                weights[name] += steps[name]
            replica.after_step()
        replica.finish()
        assert replica.step == 23
        with pytest.raises(thresher.Error, match="has finished"):
            replica.after_step()
        return flat(weights)

    finals = in_threads(work, 3)
    assert all((each == finals[0]).all() for each in finals)
    assert np.count_nonzero(finals[0] != flat(noise(0))) > 500


@pytest.mark.parametrize("saved_at", [0, 3, 8, 9, 10])
@pytest.mark.parametrize(
    "options",
    [
        {"delay": 0},
        {"delay": 2, "outer_momentum": 0.5},
        {"delay": 4},
        {"trend": 1, "decay": 0.1},
        {"delay": 2},
    ],
)
def test_own_states_resume_bit_for_bit(connect, saved_at, options):
    options = {"every": 4, **SPARSE, **options}

    def unbroken(rank):
        weights = noise(0)
        replica = connect(weights, rank, 2, job="unbroken", **options)
        train(replica, weights, saved_at)
        saved = pickle.dumps(replica.state_dict())
        train(replica, weights, 19)
        replica.finish()
        return saved, flat(weights)

    def resumed(rank):
        weights = noise(5)
        replica = connect(weights, rank, 2, job="resumed", **options)
        replica.load_state_dict(pickle.loads(states[rank]))
        assert replica.step == saved_at
        train(replica, weights, 19)
        replica.finish()
        return flat(weights)

    states, expected = zip(*in_threads(unbroken, 2), strict=True)
    assert all(each.tobytes() == expected[0].tobytes() for each in in_threads(resumed, 2))


def saved_states(connect, steps=9, **options):
    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 2, **{"job": "saved", "every": 4, **SPARSE, **options})
        train(replica, weights, steps)
        return replica.state_dict(), replica.state_dict(portable=True)

    return zip(*in_threads(work, 2), strict=True)


@pytest.mark.parametrize("merged", [False, True])
def test_a_portable_state_resumes_with_another_number_of_workers(connect, merged):
    exact, portable = saved_states(connect, outer_momentum=0.5)
    state = thresher.portable_state(reversed(exact)) if merged else portable[1]

    def resumed(rank):
        weights = noise(7)
        replica = connect(weights, rank, 3, every=2, outer_momentum=0.5, **SPARSE)
        replica.load_state_dict(state)
        loaded = replica.state_dict()
        assert replica.step == 9
        for kind in ("shared", "momentum"):
            assert flat(loaded[kind]).any()
            assert (flat(loaded[kind]) == flat(exact[0][kind])).all()
        kept = sum(map(unsent, exact)) / 2 if merged else 0
        np.testing.assert_allclose(unsent(loaded), kept, atol=1e-6)
        train(replica, weights, 15)
        replica.finish()
        return flat(weights)

    finals = in_threads(resumed, 3)
    assert all((each == finals[0]).all() for each in finals)


def test_states_on_both_sides_of_a_result_merge_to_the_furthest(connect):
    (behind, _), _ = saved_states(connect, 9, delay=2)
    (_, ahead), _ = saved_states(connect, 10, delay=2, job="later")
    merged = thresher.portable_state([behind, ahead])
    assert (merged["step"], merged["exchange"]["step"]) == (10, 2)
    assert (flat(merged["shared"]) == flat(ahead["shared"])).all()
    np.testing.assert_allclose(flat(merged["residuals"]), unsent(ahead) / 2, atol=1e-6)


def test_a_state_keeps_its_unsent_change_under_other_options(connect):
    exact, _ = saved_states(connect, delay=2)

    def resumed(rank):
        replica = connect(noise(7), rank, 2, delay=0, look_ahead=0.9, density=0.2)
        replica.load_state_dict(exact[rank])
        np.testing.assert_allclose(unsent(replica.state_dict()), unsent(exact[rank]), atol=1e-6)

    in_threads(resumed, 2)


@pytest.mark.parametrize("wire", ["fp32", "bf16"])
def test_the_sample_of_version_1_loads_whole(connect, wire):
    sample = torch.load(SAMPLE, weights_only=True)
    options = {"every": 2, "delay": 2, "outer_momentum": 0.5, "density": 0.25, "wire": wire}
    replica = connect({"w": np.zeros(4, "f")}, **options)
    replica.load_state_dict(sample)
    state = replica.state_dict()
    assert state.keys() == sample.keys()
    assert (sample.pop("version"), state["version"]) == (1, 2)
    for key, value in sample.items():
        if not (isinstance(value, dict) and "w" in value):
            assert state[key] == value
            continue
        assert value["w"].any()
        # The base follows from the other arrays, and the weights keep their distance from it.
        if key not in ("weights", "base"):
            assert state[key]["w"].tolist() == value["w"].tolist()
    change = (sample["weights"]["w"] - sample["base"]["w"]).numpy()
    assert change.any()
    np.testing.assert_allclose(state["weights"]["w"] - state["base"]["w"], change, atol=1e-6)


def test_the_sample_of_version_2_loads_whole(connect):
    sample = torch.load(SAMPLE.with_name("replica_state_v2.pt"), weights_only=True)
    replica = connect({"w": np.zeros(16, "f")}, num_shards=1, density=0.25)
    replica.load_state_dict(sample)
    state = replica.state_dict()
    assert state.keys() == sample.keys() >= {"advance", "advance_rate", "selection"}
    for key, value in sample.items():
        if isinstance(value, dict) and "w" in value:
            assert value["w"].any()
            assert state[key]["w"].tolist() == value["w"].tolist()
        else:
            assert state[key] == value


def test_a_bad_state_is_refused_and_changes_nothing(connect):
    exact, portable = saved_states(connect)
    weights = noise(3)
    replica = connect(weights)
    good = {key: value for key, value in portable[0].items() if key != "momentum"}
    for state, cause in [
        (exact[0], "only a portable state can move"),
        (good | {"version": 3}, "format version is 3"),
        (good | {"selection": b"\xff"}, "its selection is damaged"),
        (good | {"advance_rate": 9.0}, "an advance_rate of 9"),
        (good | {"send": "gradients"}, "it sends gradients"),
        (good | {"shared": {"w": good["shared"]["w"]}}, "lacks tensor"),
        (good | {"shared": good["shared"] | {"b": np.ones(5, "f")}}, "has 5 values"),
        (good | {"shared": good["shared"] | {"b": np.full(102, np.nan, "f")}}, "Inf or NaN"),
        ({key: good[key] for key in good if key != "shared"}, "has 0 values"),
        ({"version": 1, "residuals": {}}, "lacks send"),
    ]:
        with pytest.raises(ValueError, match=cause):
            replica.load_state_dict(state)
    assert replica.step == 0
    assert (flat(weights) == flat(noise(3))).all()
    assert (shared(replica, weights) == flat(noise(3))).all()


def test_shared_weights_that_differ_stop_the_job_and_name_the_rank(connect):
    _, (state, _) = saved_states(connect)

    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 3, **SPARSE)
        own = state | {"shared": {name: each.copy() for name, each in state["shared"].items()}}
        own["shared"]["b"][3] += 1e-3 * (rank == 0)
        replica.load_state_dict(own)
        with pytest.raises(thresher.Error, match="of rank 0 differ from those of rank 1") as caught:
            train(replica, weights, 30)
        assert (caught.value.cause, caught.value.rank) == ("mismatch", 0)

    in_threads(work, 3)


@pytest.mark.parametrize("delay", [0, 2])
def test_after_another_worker_has_left_nothing_is_lost(connect, delay):
    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 2, every=4, delay=delay, **SPARSE)
        if rank == 1:
            replica.close()
            return
        with pytest.raises(thresher.Error) as caught:
            train(replica, weights, 30)
        assert (caught.value.cause, caught.value.rank) == ("rank_closed", 1)
        assert (shared(replica, weights) == flat(noise(0))).all()
        fed = sum(flat(change(0, step)) for step in range(4 + delay))
        np.testing.assert_allclose(unsent(replica.state_dict()), fed, atol=1e-6)

    in_threads(work, 2)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"every": 4}, {"every": 8}, "every: rank . has . and"),
        ({}, {"send": "gradients"}, "send: rank"),
        ({"layout": ["a", "b"]}, {"layout": ["a", "c"]}, "layout: rank . has '.' and"),
    ],
)
def test_workers_with_other_options_are_refused(connect, first, second, cause):
    def work(rank):
        with pytest.raises(thresher.Error, match=cause):
            connect(noise(0), rank, 2, **[first, second][rank])

    in_threads(work, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"send": "weights"}, "send is"),
        ({"every": 0}, "every is 0"),
        ({"every": 2, "delay": 3}, "delay is 3"),
        ({"look_ahead": 1.5}, "look_ahead is 1.5"),
        ({"outer_lr": float("nan")}, "outer_lr is"),
        ({"outer_momentum": 1}, "outer_momentum is 1"),
        ({"round_trips": 3}, "round_trips is 3"),
        ({"round_trips": 1, "method": "topk", "density": 0.1}, "needs the method trim"),
        ({"trend": -1}, "trend is -1"),
        ({"decay": 1.5}, "decay is 1.5"),
        ({"send": "gradients", "decay": 0.1}, "decay is for updates"),
        ({"trend": 1, "outer_momentum": 0.5}, "give only one"),
        ({"send": "gradients", "trend": 1}, "trend is for updates"),
        ({"max_grad_norm": 1}, "max_grad_norm needs the gradients"),
        ({"send": "gradients", "delay": 1}, "delay is 1"),
        ({"send": "gradients", "every": 4}, "every is for updates"),
        ({"send": "gradients", "outer_momentum": 0.5}, "outer_momentum is for updates"),
        ({"compression": 100, "grain": 4}, "compression picks the grain"),
        ({"dencity": 0.1}, "no option 'dencity'"),
    ],
)
def test_bad_options_are_refused_by_name(connect, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        connect(noise(0), **options)


def test_weights_that_cannot_serve_are_refused(connect):
    with pytest.raises(TypeError, match="float64"):
        connect(np.zeros(4))
    with pytest.raises(ValueError, match="overlaps"):
        connect([(both := np.zeros(4, "f")), both[2:]])
    with pytest.raises(ValueError, match="Inf or NaN"):
        connect(np.full(4, np.nan, "f"))


def test_the_defaults_meet_their_compression_in_each_step(connect):
    size = 500_000

    def work(rank):
        weights, random = np.zeros(size, "f"), np.random.default_rng(rank)
        replica = connect(weights, rank, 2)
        while replica.step < 40:
            weights += random.standard_normal(size, "f")
            replica.after_step()
        replica.finish()
        return replica.stats

    for stats in in_threads(work, 2):
        every = thresher._core.ReplicaOptions().every
        # With int2, a usual step takes up to a fifth less than the largest possible.
        assert 200 <= 8 * size * every / (stats.sent_bytes + stats.received_bytes) < 250


def test_gradients_are_averaged_and_a_drift_is_noticed(connect):
    def work(rank):
        weights = noise(0)
        replica = connect(weights, rank, 3, send="gradients", **EXACT)
        with pytest.raises(thresher.Error, match="has had none"):
            replica.after_step()
        gradients = change(rank, 0)
        replica.before_step(gradients, unused=["b"] if rank else [])
        np.testing.assert_allclose(
            gradients["w"], sum(change(r, 0)["w"] for r in range(3)) / 3, atol=1e-8
        )
        np.testing.assert_allclose(gradients["b"], change(0, 0)["b"] / 3, atol=1e-8)
        weights["w"][5] += rank == 2
        for step in range(98):
            replica.after_step()
            replica.before_step(change(rank, step))
        with pytest.raises(thresher.Error, match="weights of rank 2 differ"):
            replica.before_step(change(rank, 99))

    in_threads(work, 3)
