"""The study's peers against their definitions, and its search on made-up losses."""

import math
from dataclasses import replace

import pytest
import torch

from bench.rivals import chunks, collectives, formats, race, tables, tuning, worker
from bench.rivals.method import DENSE_BYTES, Setup, flatten
from bench.rivals.methods import METHODS
from bench.rivals.runner import NotRunError, Runner
from bench.rivals.tasks import TASKS, Task
from bench.rivals.worker import Place, Run
from testbed import launch

SHAPES = [(128, 96), (96,), (10, 7)]


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in SHAPES]


def chunkings(cosine=False):
    return [chunks.Chunking(shape, cosine) for shape in SHAPES]


@pytest.mark.parametrize("cosine", [False, True])
def test_chunks_join_again_and_keep_their_norm(cosine):
    for chunking, tensor in zip(chunkings(cosine), tensors(0), strict=True):
        rows = chunking.split(tensor)
        torch.testing.assert_close(rows.norm(), tensor.norm())
        torch.testing.assert_close(chunking.join(rows), tensor)
    assert [(each.count, each.length) for each in chunkings()] == [(4, 64 * 48), (2, 48), (1, 70)]


def test_a_wave_is_one_frequency():
    wave = torch.cos((torch.arange(8) + 0.5) * 3 * math.pi / 8).expand(4, 8).contiguous()
    rows = chunks.Chunking((4, 8), cosine=True).split(wave)
    assert (rows.abs() > 1e-5).nonzero().tolist() == [[0, 3]]


@pytest.mark.parametrize(("bits", "error"), [(16, 2**-8), (2, 0.36)])
@pytest.mark.parametrize("picks", [[1, 1, 1], [90, 5, 7], [1000, 48, 70]])
def test_a_message_holds_each_chunks_largest_values(bits, error, picks):
    code = chunks.Code(chunkings(), picks, bits)
    rows = [c.split(t) for c, t in zip(chunkings(), tensors(1), strict=True)]
    message = code.encode(rows)
    assert (message.dtype, len(message)) == (torch.uint8, code.size_bytes)
    places, values = code.decode(message)
    largest = [r.abs() >= r.abs().topk(k).values[:, -1:] for r, k in zip(rows, picks, strict=True)]
    assert places.tolist() == torch.cat([e.flatten() for e in largest]).nonzero()[:, 0].tolist()
    exact = torch.cat([each.flatten() for each in rows])[places]
    assert (values - exact).norm() <= error * exact.norm()


@pytest.mark.parametrize("fewer", [10, 100])
def test_the_densest_code_nearly_fills_its_budget(fewer):
    code = chunks.densest(chunkings(), 2, fewer, lambda k, length: k * length / 4096)
    assert 0.95 < 6 * code.size_bytes / (DENSE_BYTES * sum(code.sizes) / fewer) <= 1


def test_four_bits_are_off_by_at_most_half_a_level():
    values = torch.cat([tensors(2)[0].flatten(), torch.zeros(64)]).view(-1, 64)
    message = collectives.narrow(values)
    assert 8 * message.numel() == collectives.bits_with_scales(4) * values.numel()
    error = (collectives.widen(message) - values).abs()
    assert (error <= 1.01 * values.abs().amax(1, keepdim=True) / 14).all()


class Slope(Task):
    """Plain SGD on a loss whose gradient is the worker's own `slope`."""

    def make_optimizers(self, model, rate, momentum):
        return [torch.optim.SGD(model.parameters(), rate)]


def slope(rank):
    return [each / 200 for each in tensors(10 + rank)]  # Too short to be clipped.


def descend(rank, cases):
    ends = []
    for method, fewer, knobs, steps in cases:
        model = torch.nn.ParameterList(map(torch.zeros, SHAPES))
        setup = Setup(Slope(rate=1), model, fewer, {"rate": 1, "momentum": 0} | knobs, {})
        own = METHODS[method].make(setup)
        for number in range(1, steps + 1):
            own.step(
                number, lambda m: sum((p * s).sum() for p, s in zip(m, slope(rank), strict=True))
            )
        own.finish(steps)
        ends.append(flatten(own.parameters))
    return ends


def test_the_peers_move_the_weights_as_their_papers_say():
    nesterov, plain = (
        {"outer_rate": 0.7, "outer_momentum": 0.9},
        {"outer_rate": 1, "outer_momentum": 0},
    )
    cases = [
        ("diloco", 3, nesterov, 7),
        ("diloco-4bit", 20, nesterov, 7),
        ("streaming", 30, plain | {"delay": 0}, 13),
        ("streaming", 30, plain | {"delay": 2}, 13),
        ("sparseloco", 200, {"every": 2, "outer_rate": 0.5, "decay": 0.9}, 4),
        ("demo", 0.01, {"decay": 0.9, "taken": 1, "bits": 16}, 1),
    ]
    first, second = launch.run(descend, [None, None], cases)
    assert all(map(torch.equal, first, second))
    exact, narrow, streamed, late, sparse, signs = first
    mean = -(flatten(slope(0)) + flatten(slope(1))) / 2

    shared = torch.zeros_like(mean)
    outer = torch.optim.SGD([shared], 0.7, 0.9, nesterov=True)
    for steps in (3, 3, 1):
        shared.grad = -steps * mean
        outer.step()
    torch.testing.assert_close(exact, shared)
    # Each way, four bits are off by 11% of Gaussian values.
    assert 0.01 < (narrow - shared).norm() / shared.norm() < 0.16
    assert (streamed - 13 * mean).norm() < 0.16 * 13 * mean.norm()
    # Half of what a worker does while a result is under way is given up.
    assert 0.6 < late @ mean / (13 * mean @ mean) < 0.95

    code = chunks.densest(chunkings(), 2, 100, lambda k, length: k * length / 4096)
    errors, expected = [[torch.zeros(shape) for shape in SHAPES] for _ in range(2)], 0
    for _ in range(2):
        sent = []
        for rank, own in enumerate(errors):
            own[:] = [0.9 * e - 2 * s for e, s in zip(own, slope(rank), strict=True)]
            message = code.encode([c.split(e) for c, e in zip(chunkings(), own, strict=True)])
            own[:] = [e - s for e, s in zip(own, code.spread([message]), strict=True)]
            sent.append(flatten(code.spread([message])))
        expected += 0.5 * sum(sent) / sum(each != 0 for each in sent).clamp(min=1)
    torch.testing.assert_close(sparse, expected)

    assert set(signs.tolist()) == {-1, 1}
    assert (signs == mean.sign()).float().mean() > 0.99


@pytest.mark.parametrize("task", ["small", "apart"])
def test_no_two_workers_read_the_same_row(task):
    shares = [TASKS[task].share(r, 40, torch.Generator().manual_seed(0)).tolist() for r in range(4)]
    assert sorted(row for share in shares for row in share) == list(range(40))
    assert (max(shares[0]) < 10) == (task == "apart")


class MadeUp(Runner):
    def __init__(self, loss):
        self.made, self._loss = {}, loss

    def result(self, run):
        self.made[str(run)] = run
        return {"loss": self._loss(run), "bytes": 1 / run.fewer}

    def step_seconds(self, run):
        return 0.05 + 1 / run.fewer


def bowl(run):
    ideal = 0.016 if run.task == "small" else TASKS[run.task].rate
    return 1 + abs(math.log(run.knobs["rate"] / ideal)) + abs(run.knobs.get("momentum", 0) - 0.6)


def test_the_search_finds_the_bottom_and_passes_over_what_diverges():
    runner = MadeUp(lambda run: math.nan if run.knobs["rate"] > 0.02 else bowl(run))
    assert tuning.tuned(runner, "dense", 1).knobs == pytest.approx({"rate": 0.016, "momentum": 0.6})


def test_no_method_gets_more_trials_than_a_peer():
    runner = MadeUp(lambda run: 1 / run.knobs["rate"])  # No search comes to an end by itself.
    for method in METHODS:
        tuning.tuned(runner, method, tuning.MAIN_BUDGET)
    tried = [run.method for run in runner.made.values()]
    searched = {name: tuning.TRIALS for name, entry in METHODS.items() if not entry.follows}
    assert {name: tried.count(name) for name in tried} == searched


@pytest.mark.parametrize("task", ["small", "large", "muon"])
def test_the_unchanged_optimizer_is_denses(task):
    runner = MadeUp(bowl)
    dense, own = (tuning.settings(runner, task, m, 200) for m in ("dense", "attach-unchanged"))
    assert own.knobs == pytest.approx(dense.knobs)


@pytest.mark.parametrize(
    ("needed", "expected"),
    [(3500, (3500, True)), (2000, (2000, True)), (9000, (9000, True)), (20000, (12000, False))],
)
def test_steps_to_denses_loss_lie_between_whole_runs(needed, expected):
    runner = MadeUp(lambda run: 2 - math.log(run.steps / needed))
    assert race.steps_to(2, runner, Run("small", "demo", 50, {}, 3000)) == pytest.approx(expected)


def test_tables_say_what_diverged_and_what_never_arrived():
    runner = MadeUp(lambda run: {"dense": 2, "sparseloco": math.nan}.get(run.method, 2.1))
    assert list(tables.markdown(tables.others(runner, ["sparseloco", "attach"])))[2:] == [
        "| sparseloco" + " | diverged" * 4 + " |",
        "| attach" + " | +5.0% at 200" * 4 + " |",
    ]
    assert list(tables.times(runner, ["diloco"]))[1] == ["diloco", "200", "> 12000", "55", "> 660"]


def test_a_report_leaves_out_only_what_has_not_been_run():
    def loss(run):
        if run.task == "muon":
            raise NotRunError(str(run))
        return 2 if run.method == "dense" else 2.1

    gap = "+5.0% at 200"
    assert list(tables.others(MadeUp(loss), ["attach"]))[1] == ["attach", gap, "", gap, gap]


def test_a_method_that_is_far_behind_gets_no_longer_run():
    losses = {"dense": lambda steps: 2, "attach": lambda steps: 2 - math.log(steps / 2900)}
    runner = MadeUp(lambda run: losses.get(run.method, lambda steps: 3)(run.steps))
    assert race.finish(runner, "medium", "attach").steps == pytest.approx(2900)
    behind = race.finish(runner, "medium", "demo")
    assert (behind.steps, behind.reached) == (4350, False)


@pytest.mark.parametrize("method", [each for each in METHODS if each != "dense"])
def test_every_method_enters_the_race_twice(method):
    assert len({str(run) for run in race.entries(MadeUp(bowl), "medium", method)}) == 2


def test_a_free_exchange_takes_denses_steps():
    losses = {
        "dense": lambda steps: 2,
        "attach-unchanged": lambda steps: 2 - math.log(steps / 3300),
    }
    runner = MadeUp(lambda run: losses[run.method](run.steps))
    rows = list(tables.free(runner, ["attach-unchanged"]))[1:]
    assert [row[:3] for row in rows] == [["free", "1", "3000"], ["attach-unchanged", "200", "3300"]]


def test_each_seed_is_compared_with_denses_run_of_that_seed():
    runner = MadeUp(lambda run: (2 + run.seed) * (1 if run.method == "dense" else 1.01))
    assert list(tables.seeds(runner, ["attach"]))[1] == ["attach", *["+1.0% at 200"] * 3]


def test_a_density_is_reported_over_its_seeds_and_beside_its_tasks_dense_run():
    class Seeded(MadeUp):
        def result(self, run):
            diverges = run.knobs.get("density") == 0.01 and run.seed == 2
            size = {"transformer": 100, "cnn": 50}.get(run.task, 7) if run.method == "dense" else 1
            scores = {"accuracy": 0.8 + run.seed / 100} if run.task == "cnn" else {}
            return {"loss": math.nan if diverges else 1 + run.seed / 10, "bytes": size, **scores}

    rows = list(tables.densities(Seeded(None), ["register-embedded"]))[1:]
    cells = {(task, settings.split()[0]): rest for task, _, settings, *rest in rows}
    assert cells["transformer", "density=0.05"] == ["100", "1.100 ± 0.100", ""]
    assert cells["cnn", "density=0.05"] == ["50", "1.100 ± 0.100", "81.00% ± 1.00%"]
    assert cells["cnn", "density=0.01"] == ["50", "diverged", "diverged"]
    first = list(tables.sweep(Seeded(None), METHODS))[1]
    assert first == ["50", "10.0%", "int4", "4", "0.0", "1.100 ± 0.100"]


def train_briefly(rank, runs, place):
    return [worker.train(rank, replace(run, steps=30), place) for run in runs]


def test_a_runs_knobs_set_the_hooks_format(tmp_path):
    place = Place(tmp_path / "rows.pt", {}, "lo")
    training, held_out = TASKS["cnn"].load()
    torch.save((training[:1000].clone(), held_out[:200].clone()), place.data)
    runs = [replace(run, task="cnn") for run in formats.SWEEP[50]]
    for run, result in zip(runs, launch.run(train_briefly, [None], runs, place)[0], strict=True):
        assert result["sends"] / 30 == pytest.approx(run.knobs["density"], rel=0.1)
        assert result["accuracy"] > 0.3  # Guessing gives 0.1.


def test_a_study_goes_on_from_its_file(tmp_path):
    path, run = tmp_path / "results.jsonl", Run("small", "dense", 1, {"rate": 0.01}, 10)
    with pytest.raises(NotRunError, match="small dense"):
        Runner(path, read_only=True).result(run)
    Runner(path)._kept(str(run), lambda: {"loss": math.nan})
    assert Runner(path, read_only=True).loss(run) == math.inf
