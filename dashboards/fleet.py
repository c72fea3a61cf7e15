"""The dashboard of all shards and jobs."""

from grafana_foundation_sdk.models.dashboard import DynamicConfigValue

import queries
from panels import (
    ON_TARGET,
    TIME_LOST,
    WAITED,
    Column,
    Panel,
    board,
    choices,
    graph,
    listing,
    number,
)

# A job's figures need all its shards, so they do not heed the shard variable.
ALL_JOBS = queries.Scope("thresher_job_", 'namespace=~"$namespace", job_name=~"$job"')
JOBS = ALL_JOBS.by("namespace", "client", "job_name")
ALL_SHARDS = queries.Scope("thresher_", 'namespace=~"$namespace", shard=~"$shard"')
SHARDS = ALL_SHARDS.by("namespace", "shard")
# Embedded shards come and go with their jobs, so they are never down.
UP = SHARDS.aggregate("max", f'up{{service="thresher", {SHARDS.matchers}}}')
OPEN_JOB = {
    "title": "Open this job",
    "url": "/d/thresher-job?var-job=${__value.text:percentencode}"
    "&${datasource:queryparam}&${__url_time_range}",
}

glance = [
    number("Shards up", "short", "Without embedded ones.", {"": f"sum({UP})"}).no_value("0"),
    number(
        "Shards down",
        "short",
        "Standing shards that Prometheus knows of and cannot scrape.",
        {"": f"sum(1 - {UP})"},
        [(None, "green"), (1, "red")],
    ).no_value("0"),
    number(
        "Jobs",
        "short",
        "Each counts once, however many shards it uses.",
        {"": f"count({JOBS.gauge('workers')})"},
    ).no_value("0"),
    number("Workers", "short", "Of all jobs.", {"": f"sum({JOBS.gauge('workers')})"}).no_value("0"),
    number("Traffic", "Bps", "Of all jobs, in both directions.", {"": queries.traffic(ALL_JOBS)}),
    number(
        "Traffic saved",
        "percentunit",
        "Of all jobs, against dense fp32 through the same shards.",
        {"": queries.traffic_saved(ALL_JOBS)},
    ).decimals(1),
]

running = listing(
    "Running jobs",
    "A name leads to the job's dashboard.",
    Column("Workers", "short", JOBS.gauge("workers")),
    Column("Steps per second", "short", JOBS.rate("steps")),
    Column("Density", "percentunit", queries.density(JOBS)),
    Column("Against target", "percentunit", queries.density_against_target(JOBS), ON_TARGET),
    Column("Traffic saved", "percentunit", queries.traffic_saved(JOBS)),
    Column(
        "Lost to straggler",
        "percentunit",
        JOBS.aggregate("max", queries.time_lost(JOBS)),
        TIME_LOST,
    ),
    Column("Waiting", "s", JOBS.gauge("waiting_seconds"), WAITED),
).override_by_name("job_name", [DynamicConfigValue("links", [OPEN_JOB])])

jobs = [
    graph(
        "Density against target",
        "percentunit",
        "100% is on target.",
        {"{{job_name}}": queries.density_against_target(JOBS)},
    ),
    graph(
        "Traffic by job",
        "Bps",
        "In both directions, over all shards.",
        {"{{job_name}}": queries.traffic(JOBS)},
    ),
    graph(
        "Stragglers",
        "percentunit",
        "Ranks to which a job loses more than a tenth of its wall time.",
        {"{{job_name}}, rank {{rank}}": f"{queries.time_lost(JOBS)} > 0.1"},
    ).no_value("none"),
]

work = [
    graph(
        "Traffic by shard",
        "Bps",
        "Compare each direction with the shard's link.",
        {"{{shard}} in": SHARDS.rate("received_bytes"), "{{shard}} out": SHARDS.rate("sent_bytes")},
    ),
    graph(
        "Event loop utilisation",
        "percentunit",
        "A shard has one loop. Near 100%, jobs queue for it and need more shards.",
        {"{{shard}}": SHARDS.rate("busy_seconds")},
    ),
    graph(
        "Round duration",
        "s",
        "The 99th percentile of the time from a round's first message to its last.",
        {"{{shard}}": SHARDS.quantile(0.99, "round_duration_seconds")},
    ),
]

resources = [
    graph(
        "Processor",
        "short",
        "Cores in use. An embedded shard's figure includes its rank's training.",
        {"{{shard}}": SHARDS.rate("cpu_seconds")},
    ),
    graph(
        "Memory",
        "bytes",
        "Resident. An embedded shard's figure includes its rank's training.",
        {"{{shard}}": SHARDS.gauge("resident_memory_bytes")},
    ),
    graph(
        "Buffers in use",
        "percentunit",
        "Of --max-buffered-bytes. A full shard refuses new jobs.",
        {"{{shard}}": f"{SHARDS.gauge('buffered_bytes')} / {SHARDS.gauge('max_buffered_bytes')}"},
    ),
]

# Gives each column the label `version`, which the table then shows.
VERSIONS = SHARDS.by("version")
WITH_VERSION = f"* on (namespace, shard) group_right {VERSIONS.gauge('build_info')}"

health: list[Panel] = [
    listing(
        "Running shards",
        "Standing and embedded shards that answer.",
        Column("Uptime", "s", f"(time() - {SHARDS.gauge('start_time_seconds')}) {WITH_VERSION}"),
        Column("Jobs", "short", f"{SHARDS.gauge('jobs')} {WITH_VERSION}"),
        Column("Rounds per second", "short", f"{SHARDS.rate('rounds')} {WITH_VERSION}"),
    ),
    graph(
        "Faults",
        "ops",
        "Summed over shards, so a fault that several see counts at each. The logs give causes.",
        {
            "refusals": ALL_SHARDS.rate("refusals"),
            "lost workers": ALL_SHARDS.rate("lost_workers"),
            "rebuilt jobs": ALL_SHARDS.rate("rebuilt_jobs"),
            "denied connections": ALL_SHARDS.rate("denied_connections"),
        },
    ),
]

TARGETS = 'up{service=~"thresher|thresher-embedded"}'
DASHBOARD = board(
    "fleet",
    "Every job in a line, and the health and load of the shards.",
    [
        choices("namespace", "Of the shards, on Kubernetes.", TARGETS, "namespace"),
        choices("job", "Applies to the figures of jobs.", "thresher_job_workers", "job_name"),
        choices("shard", "Applies to the figures of shards.", TARGETS, "shard"),
    ],
    {"At a glance": [glance], "Jobs": [[running], jobs], "Shards": [work, resources, health]},
)
