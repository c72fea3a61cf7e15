"""The panels' own queries, on what Prometheus scraped during training."""

import math
import re
import socket
import subprocess
from statistics import mean, median, mode

import numpy as np
import pytest
import yaml

import boards
import picture
import servers
import thresher
from scenario import EMBEDDED, FINAL_STEP, JOB, LOGGED, NEIGHBOUR_DENSITY, SHARDS
from training import DELAY_SECONDS, DENSITY, PAUSE_SECONDS, VICTIMS, WORKERS, make_model

VALUES = sum(parameter.numel() for parameter in make_model().parameters())
TOLERANCE = 0.02
# A window that holds the whole run.
HOUR = 3600
DISTANCE = "Distance from the shared weights"
# These need an elastic replica.
OF_NEIGHBOUR = {DISTANCE, "Members", "Joins and drops", "Transfers"}
OF_NEIGHBOUR |= {"Speed of each replica", "Share of the work", "Link of each replica"}
OF_KEEPER = ("End", "Kept step", "Kept on disk", "Keeper")
OF_NEIGHBOUR |= {"Loss", "Other logged numbers", *OF_KEEPER}


def counted(run, name):
    """A statistic of every step of every rank."""
    return [step[name] for rank in run.ranks for stage in rank.values() for step in stage.stats]


def overall(run, board, title, **chosen):
    return run.read(board, title, run.idle - HOUR, run.idle, **chosen)


def during(run, stage, title):
    # Ranks report late, so the window leaves out the stage's first second.
    return run.read("job", title, run.stages[stage].start + 1, run.stages[stage].end)


def agree(what, shown, expected):
    print(f"{what}: {shown:.6g} against {expected:.6g}, {shown / expected - 1:+.2%}")
    assert shown == pytest.approx(expected, rel=TOLERANCE), what


@pytest.mark.parametrize(("board", "title"), boards.PANELS)
def test_every_query_returns_data_with_distinct_legends(run, board, title):
    panel = boards.PANELS[board, title]
    for target in panel["targets"]:
        series = run.series(board, target, **{"job": "neighbour"} if title in OF_NEIGHBOUR else {})
        assert series, target["expr"]
        assert all(math.isfinite(value) for _, points in series for value in points.values())
        if panel["type"] != "table":
            legends = {boards.legend(target, labels) for labels, _ in series}
            assert len(legends) > 1 or len(series) == 1, target["expr"]


@pytest.mark.parametrize("board", boards.BOARDS)
def test_variables_offer_what_there_is(run, board):
    offered = {}
    for variable in boards.variables(board):
        query = boards.fill(board, variable["query"], 0, job=JOB)
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
        offered[variable["name"]] = run.prometheus.get(
            f"label/{label}/values", **{"match[]": series}
        )
    assert offered["job"] == [JOB, "embedded", "finished", "flipped", "neighbour"]
    assert offered["namespace"] == ["ml"]
    if board == "job":
        assert offered["shard"] == [*SHARDS]
        assert run.client in offered["client"]
    else:
        assert offered["shard"] == [*SHARDS, EMBEDDED]


def test_a_broken_worker_is_named_for_as_long_as_its_job_lasts(run):
    metric = "thresher_job_broken_rank"
    [(labels, points)] = run.prometheus.range(f"last_over_time({metric}[1h])", run.start, run.end)
    assert (labels["job_name"], {*points.values()}) == ("flipped", {1})
    assert not run.prometheus.range(metric, run.end - 1, run.end)


def test_alerts_use_metrics_that_exist(run):
    groups = yaml.safe_load((boards.DIRECTORY / "alerts.yaml").read_text())["groups"]
    used = {m for g in groups for r in g["rules"] for m in re.findall(r"thresher_\w+", r["expr"])}
    assert used <= set(run.prometheus.get("label/__name__/values"))
    rules = [rule for group in run.prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    assert not [rule["name"] for rule in rules if rule["state"] == "firing"]


def test_the_manual_lists_every_metric_and_its_queries_work(run):
    tables, _, rest = (boards.ROOT / "docs/reference/metrics.md").read_text().partition("```promql")
    names = [n for n in run.prometheus.get("label/__name__/values") if n.startswith("thresher_")]
    families = {re.sub(r"_(bucket|count|sum)$", "", name) for name in names}
    assert set(re.findall(r"thresher_\w+", tables)) == families
    for query in rest.partition("```")[0].split("\n\n"):
        assert run.prometheus.range(query, run.start, run.end), query


def test_metrics_follow_the_conventions(promtool):
    with (
        thresher.Server() as shard,
        thresher.Client(servers=shard.address, tensors={"v": 100}) as client,
    ):
        client.all_reduce(np.ones(100, np.float32))
        servers.wait_for("a report", lambda: "phase=" in servers.scrape(shard.metrics_address))
        page = servers.scrape(shard.metrics_address)
    subprocess.run([promtool, "check", "metrics"], input=page, text=True, check=True, timeout=60)


def test_density_agrees_with_the_workers(run):
    steps = zip(counted(run, "density"), counted(run, "skipped"), strict=True)
    density = mean(density for density, skipped in steps if not skipped)
    agree("density", overall(run, "job", "Density")[""], density)
    agree("against target", overall(run, "job", "Density against target")[""], density / DENSITY)
    shown = overall(run, "job", "Density and target")
    agree("density's graph", shown["measured"], density)
    agree("target", shown["target"], DENSITY)


def test_bytes_agree_with_the_workers(run):
    sent, received = counted(run, "sent_bytes"), counted(run, "received_bytes")
    shown = overall(run, "job", "Bytes per worker and step")
    agree("sent in a step", shown["to shards"], mean(sent))
    agree("received in a step", shown["from shards"], mean(received))
    shown = overall(run, "job", "Traffic")
    agree("sent", HOUR * shown["to shards"], sum(sent))
    agree("received", HOUR * shown["from shards"], sum(received))
    agree("dense", HOUR * shown["dense, each way"], 4 * VALUES * len(sent))
    left = 1 - overall(run, "job", "Traffic saved")[""]
    agree("not saved", left, (mean(sent) + mean(received)) / (8 * VALUES))


def test_steps_and_size_count_once(run):
    skipped = counted(run, "skipped")
    shown = overall(run, "job", "Steps")
    agree("steps", HOUR * shown["committed"], skipped.count(False) / WORKERS)
    assert round(HOUR * shown["skipped"]) == skipped.count(True) / WORKERS > 0
    size = {"workers": WORKERS, "ranks in a worker": 1, "values": VALUES}
    assert overall(run, "job", "Size") == size


def test_the_fleet_counts_each_job_and_shard_once(run):
    expected = {"Shards up": len(SHARDS), "Shards down": 0, "Jobs": 4, "Workers": WORKERS + 3}
    for title, count in expected.items():
        # A scrape that times out moves these for a moment.
        [(_, points)] = run.series("fleet", boards.PANELS["fleet", title]["targets"][0])
        assert mode(points.values()) == count, title
    targets = boards.PANELS["fleet", "Running jobs"]["targets"]
    [target] = [each for each in targets if each["legendFormat"] == "Density"]
    lines = sorted(
        (labels["job_name"], round(points[max(points)], 3))
        for labels, points in run.series("fleet", target, window=HOUR)
        if labels["job_name"] != "finished"  # An hour also reaches back to that one.
    )
    others = [(name, NEIGHBOUR_DENSITY) for name in (JOB, "embedded", "neighbour")]
    assert lines == [(JOB, DENSITY), *others]


@pytest.mark.parametrize("shard", SHARDS)
def test_choosing_a_shard_leaves_the_totals_of_jobs_alone(run, shard):
    def totals(board, target, **chosen):
        series = run.series(board, target, **chosen)
        return {(labels.get("shard"), str(labels)): sum(p.values()) for labels, p in series}

    for (board, title), panel in boards.PANELS.items():
        for target in panel["targets"]:
            # With topk, ties may fall either way.
            if "thresher_job_" in target["expr"] and "topk" not in target["expr"]:
                expected = {k: v for k, v in totals(board, target).items() if k[0] in (None, shard)}
                assert totals(board, target, shard=shard) == pytest.approx(expected), title


@pytest.mark.parametrize(
    ("stage", "cause", "innocent"),
    [
        ("slow compute", "Compute by rank", "Transfer by rank"),
        ("slow link", "Transfer by rank", "Compute by rank"),
    ],
)
def test_a_slow_rank_is_named_with_its_cause(run, stage, cause, innocent):
    rank = f"rank {VICTIMS[stage]}"

    def excess(title):
        shown = during(run, stage, title)
        return shown.pop(rank) - median(shown.values())

    assert list(during(run, stage, "Straggler")) == [rank]
    assert excess(cause) > DELAY_SECONDS / 3 > excess(innocent)
    target = boards.PANELS["job", "Last rank to arrive"]["targets"][0]
    [(_, points)] = run.series("job", target, run.stages[stage].start, run.stages[stage].end)
    assert mode(points.values()) == VICTIMS[stage]


def test_a_replica_shows_its_distance_and_hides_some_of_its_exchange(run):
    window = run.stages["healthy"].start, run.stages["healthy"].end
    assert run.read("job", "Exchange hidden", *window) == {"hidden": 0}
    assert run.read("job", DISTANCE, *window) == {}
    assert 0.2 < run.read("job", "Exchange hidden", *window, job="neighbour")["hidden"] < 1
    # A step moves each weight by a hundredth, and a replica is two steps and a remnant ahead.
    assert 0.01 < run.read("job", DISTANCE, *window, job="neighbour")["distance"] < 0.03


def test_only_an_elastic_job_shows_its_members(run):
    window = run.stages["healthy"].start, run.stages["healthy"].end
    assert run.read("job", "Members", *window) == {}
    shown = run.read("job", "Members", *window, job="neighbour")
    assert shown == {"members": 1, "joining": 0, "min_workers": 1}


def test_a_replica_shows_its_host_speed_and_share(run):
    window = run.stages["healthy"].start, run.stages["healthy"].end
    legend = f"0 on {socket.gethostname()}"
    assert run.read("job", "Share of the work", *window, job="neighbour") == {legend: 1}
    speeds = run.read("job", "Speed of each replica", *window, job="neighbour")
    assert speeds == {legend: pytest.approx(10, rel=0.2)}


def test_a_replica_shows_what_it_logs(run):
    window = run.stages["healthy"].start, run.stages["healthy"].end
    losses = run.read("job", "Loss", *window, job="neighbour")
    others = run.read("job", "Other logged numbers", *window, job="neighbour")
    assert (losses | others, list(others)) == (LOGGED, ["accuracy"])
    assert run.read("job", "Loss", *window) == {}


def test_the_keeper_shows_a_job_after_its_workers_have_gone(run):
    def shown(job):
        return [overall(run, "job", title, job=job).get("") for title in OF_KEEPER]

    assert overall(run, "job", "Members", job="finished") == {}
    end, step, size_bytes, failing = shown("finished")
    assert (end, step, failing) == (1, FINAL_STEP, 0)
    assert 4 * 2000 < size_bytes < 40 * 2000
    end, _, size_bytes, failing = shown("neighbour")
    assert (end, failing) == (0, 0)
    assert size_bytes > 4 * 20_000
    assert shown(JOB) == [None] * 4

    [variable] = [each for each in boards.variables("job") if each["name"] == "job"]
    series = re.fullmatch(r"label_values\((.*), job_name\)", variable["query"])[1]
    present = run.prometheus.range(series, run.idle, run.idle)
    assert "finished" in {labels["job_name"] for labels, _ in present}


def test_a_keeper_that_has_no_room_gives_what_the_alert_looks_for(tmp_path):
    def is_failing():
        weights[:] += 0.01
        replica.after_step()
        return 'thresher_kept_failing{job_name="big"} 1' in servers.scrape(shard["metrics_address"])

    weights = np.ones(2000, np.float32)
    with (
        servers.shard("--keep", tmp_path, "--keep-bytes", "1000") as shard,
        thresher.Replica(weights, servers=shard["address"], job="big", elastic=True) as replica,
    ):
        servers.wait_for("the keeper to fail", is_failing)
        page = servers.scrape(shard["metrics_address"])
    assert 'thresher_kept_step{job_name="big"} 0' in page


def test_phases_add_up_to_the_step(run):
    seconds = 1 / during(run, "slow compute", "Steps")["committed"]
    phases = during(run, "slow compute", "Step time by phase")
    names = {"compute", "select", "copy", "decode", "transfer", "queue", "wait", "sum"}
    assert phases.keys() == names
    # The window holds some 15 steps, and cuts through one at each end.
    assert sum(phases.values()) == pytest.approx(seconds, rel=0.25)


def test_a_paused_rank_is_waited_for(run):
    stage = run.stages["pause"]
    target = boards.PANELS["job", "Waiting for"]["targets"][0]
    series = run.series("job", target, stage.start, stage.end)
    seconds, rank = max((max(points.values()), labels["rank"]) for labels, points in series)
    assert rank == str(VICTIMS["pause"])
    assert PAUSE_SECONDS / 2 < seconds < stage.end - stage.start + 1
    assert not run.series("job", target, run.idle, run.idle)


def test_picture(run, request, tmp_path):
    path = request.config.getoption("--picture") or tmp_path / "dashboard.png"
    figure = picture.draw(run)
    assert all(axes.has_data() or axes.texts for axes in figure.axes)
    figure.savefig(path, dpi=90)
