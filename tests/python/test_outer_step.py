"""The automatic outer step, on plain arrays."""

import numpy as np
import pytest

import thresher
from replicas import EXACT, in_threads

SIZE = 4096


@pytest.fixture
def run():
    """Calls `work(replica, weights)` for each of some workers, whose weights begin at zero."""
    with thresher.Server(metrics_listen=None) as server:

        def run(work, workers, **options):
            def join(rank):
                weights = np.zeros(SIZE, "f")
                place = {"servers": server.address, "rank": rank, "world_size": workers}
                with thresher.Replica(weights, **place, timeout=60, **options) as replica:
                    return work(replica, weights)

            return in_threads(join, workers)

        yield run


def descend(replica, weights, momentum, steps, gradient):
    velocity = np.zeros(SIZE, "f")
    for _ in range(steps):
        velocity = momentum * velocity + (1 - momentum) * gradient()
        weights -= velocity
        replica.after_step()


@pytest.mark.parametrize(("alike", "gain"), [(True, 1), (False, 2)])
def test_the_shared_weights_move_as_far_as_one_workers_would(run, alike, gain):
    def work(replica, weights):
        change = np.random.default_rng(0 if alike else replica.member).standard_normal(SIZE, "f")
        weights += change
        for _ in range(4):
            replica.after_step()
        return change, weights.copy()

    changes, ends = zip(*run(work, 4, **EXACT, delay=0), strict=True)
    mean = np.mean(changes, axis=0)
    assert ends[0] @ mean / (mean @ mean) == pytest.approx(gain, rel=0.001 if alike else 0.08)


@pytest.mark.parametrize(
    ("momentum", "least", "most"), [(0, 0, 0.1), (0.6, 0.2, 0.5), (0.9, 1.7, 2)]
)
def test_the_advance_follows_the_optimizers_momentum(run, momentum, least, most):
    def work(replica, weights):
        random = np.random.default_rng(0)
        descend(replica, weights, momentum, 60, lambda: random.standard_normal(SIZE, "f"))
        return replica.state_dict()["advance_rate"]

    assert least <= run(work, 1)[0] <= most


def test_an_advance_is_taken_back_when_the_change_stops(run):
    def work(replica, weights):
        for _ in range(40):
            weights += 1
            replica.after_step()
        states = [replica.state_dict()]
        for _ in range(2):
            replica.after_step()
        states.append(replica.state_dict())
        return [[next(iter(each[key].values()))[0] for each in states] for key in keys]

    keys = ("advance", "shared", "momentum")
    [(advances, shared, momenta)] = run(work, 1, **EXACT, delay=0)
    assert advances == [4, 0]
    # The result is -4, and the trend, which decays by 2%, adds its part.
    assert momenta[1] == pytest.approx((momenta[0] - 4) / 1.02)
    assert shared[1] - shared[0] == pytest.approx(-4 + 0.7 * 0.02 * momenta[0], rel=0.001)


def test_a_steady_change_gets_the_trend_at_any_precision(run):
    def work(replica, weights):
        for _ in range(600):
            before = weights.mean()
            weights += 2**-10
            replica.after_step()
            weights += 2**-10
            replica.after_step()
        return (weights.mean() - before) / 2**-9

    for wire in ("fp32", "bf16"):
        assert run(work, 1, density=1, wire=wire, job=wire) == [pytest.approx(1.7, rel=0.03)]


@pytest.mark.parametrize(("momentum", "gain"), [(0, 2), (0.9, 1.2)])
def test_changes_that_lag_are_lengthened_less(run, momentum, gain):
    def work(replica, weights):
        random = np.random.default_rng(replica.member)
        descend(replica, weights, momentum, 200, lambda: random.standard_normal(SIZE, "f"))
        return weights.copy()

    ends = [
        run(work, 4, **EXACT, scale_outer_lr=scaled, job=f"{scaled}")[0] for scaled in (True, False)
    ]
    assert ends[0] @ ends[1] / (ends[1] @ ends[1]) == pytest.approx(gain, rel=0.08)


@pytest.mark.parametrize("options", [{}, {"compression": 20}, {"every": 1}, {"delay": 2}])
def test_weights_that_the_loop_pins_stay_bounded_beside_much_momentum(run, options):
    def work(replica, weights):
        random = np.random.default_rng(replica.member)
        velocity = np.zeros(SIZE, "f")
        for step in range(400):
            velocity = 0.9 * velocity + 0.01 * random.standard_normal(SIZE, "f")
            weights -= velocity
            if step >= 20:
                weights[:64] = 0
            replica.after_step()
        return np.abs(weights[:64]).max(), np.abs(weights[64:]).mean()

    for pinned, others in run(work, 2, **options):
        assert pinned < 2 * others


@pytest.mark.parametrize("density", [0.002, 0.07, 0.6, 1])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_workers_that_agree_converge_on_curvatures_of_all_sizes(run, density, momentum):
    curvature = np.geomspace(0.003, 0.3, SIZE, dtype="f")

    def work(replica, weights):
        random = np.random.default_rng(replica.member)

        def gradient():
            return curvature * (weights - 1) + 1e-4 * random.standard_normal(SIZE, "f")

        descend(replica, weights, momentum, 600, gradient)
        return float(np.mean(curvature * (weights - 1) ** 2) / np.mean(curvature))

    assert max(run(work, 2, density=density)) < 0.05
