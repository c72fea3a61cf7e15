"""The dashboard of one job."""

import queries
from panels import (
    ON_TARGET,
    TIME_LOST,
    WAITED,
    board,
    choice,
    choices,
    dotted,
    graph,
    logarithmic,
    number,
    stacked,
    unanchored,
    worded,
)

# Only the last section heeds the shard variable: the rest needs all shards, or else the lead.
JOB = queries.Scope("thresher_job_", 'job_name="$job", namespace=~"$namespace", client=~"$client"')
KEPT = queries.Scope("thresher_kept_", JOB.matchers)
RANKS = JOB.by("rank")
PARTITIONS = JOB.by("partition")
SHARDS = JOB.where('shard=~"$shard"').by("shard")


def per_worker_and_step(name: str) -> str:
    rounds = f"({JOB.rate('steps')} + {JOB.rate('skipped_steps')} > 0)"
    return f"{JOB.rate(name)} / {rounds} / {JOB.gauge('workers')}"


def phase_by_rank(phase: str) -> dict[str, str]:
    seconds = RANKS.where(f'phase="{phase}"').rate("rank_phase_seconds")
    return {"rank {{rank}}": f"{seconds} / {RANKS.rate('rank_reported_steps')}"}


glance = [
    number(
        "Density",
        "percentunit",
        "The part of the gradient that a step sends.",
        {"": queries.density(JOB)},
    ).decimals(2),
    number(
        "Density against target",
        "percentunit",
        "100% is on target. The method trim never goes above it.",
        {"": queries.density_against_target(JOB)},
        ON_TARGET,
    ).decimals(0),
    number(
        "Traffic saved",
        "percentunit",
        "Both directions, with headers, against dense fp32 through the same shards.",
        {"": queries.traffic_saved(JOB)},
    ).decimals(1),
    number("Steps per second", "short", "Committed steps.", {"": JOB.rate("steps")}).decimals(1),
    number(
        "Straggler",
        "percentunit",
        "The rank that costs the job most, and the share of wall time lost to it.",
        {"rank {{rank}}": f"topk(1, {queries.time_lost(JOB)})"},
        TIME_LOST,
    ).decimals(0),
    number(
        "Waiting for",
        "s",
        "A rank that the open round has been waiting for, for more than a second.",
        {"rank {{rank}}": f"topk(1, {RANKS.gauge('waiting_seconds')})"},
        WAITED,
    ).no_value("nobody"),
]

traffic = [
    graph(
        "Density and target",
        "percentunit",
        "Values selected over values offered. The target falls during a warm-up.",
        {"measured": queries.density(JOB), "target": JOB.gauge("target_density_ratio")},
    ),
    logarithmic(
        graph(
            "Traffic",
            "Bps",
            "Of all workers, with headers, beside what dense fp32 would take.",
            {
                "to shards": JOB.rate("received_bytes"),
                "from shards": JOB.rate("sent_bytes"),
                "dense, each way": JOB.rate("dense_bytes"),
            },
        )
    ),
    graph(
        "Bytes per worker and step",
        "decbytes",
        "What a worker's link must carry for one step.",
        {
            "to shards": per_worker_and_step("received_bytes"),
            "from shards": per_worker_and_step("sent_bytes"),
        },
    ),
]

stragglers = [
    graph(
        "Time lost to each rank",
        "percentunit",
        "How long after the median worker a rank arrived when it came last, as a share of wall "
        "time. One long wait counts when it ends, and may pass 100%. "
        "A job of more than 32 workers shows the 32 that most recently came last.",
        {"rank {{rank}}": queries.time_lost(JOB)},
    ),
    graph(
        "Compute by rank",
        "s",
        "A step's time outside thresher. A slow device or data loader shows here.",
        phase_by_rank("compute"),
    ),
    graph(
        "Transfer by rank",
        "s",
        "A step's time on the network. A slow link shows here.",
        phase_by_rank("transfer"),
    ),
]

time = [
    stacked(
        graph(
            "Step time by phase",
            "s",
            "The mean over workers. compute is outside thresher; select, copy and decode are the "
            "worker's; transfer is the network's; queue and sum the shard's; wait is for peers.",
            {
                "{{phase}}": f"{JOB.by('phase').rate('phase_seconds')}"
                f" / on () group_left {JOB.rate('reported_steps')}"
            },
        )
    ),
    dotted(
        graph(
            "Last rank to arrive",
            "none",
            "In the last step before each scrape. In a healthy job it wanders.",
            {"rank": JOB.gauge("last_rank")},
        )
    ),
    graph(
        "Long waits",
        "s",
        "How long the open round has been waiting for a rank, if for more than a second. At the "
        "workers' timeout, 300 s by default, the job fails.",
        {"rank {{rank}}": RANKS.gauge("waiting_seconds")},
    ).no_value("none"),
]

training = [
    graph(
        "Steps",
        "ops",
        "A step is skipped when some rank has Inf or NaN. A GradScaler causes a few.",
        {"committed": JOB.rate("steps"), "skipped": JOB.rate("skipped_steps")},
    ),
    graph(
        "Residual norm",
        "short",
        "The L2 norm of what a worker holds back, as the RMS over workers. It should level off.",
        {"norm": JOB.gauge("residual_norm")},
    ),
    graph(
        "Threshold",
        "sci",
        "The magnitude from which a value is a candidate. dense and spardl have none.",
        {"threshold": JOB.gauge("threshold")},
    ),
]

replicas = [
    graph(
        "Exchange hidden",
        "percentunit",
        "The share of an exchange's time during which the workers went on computing. "
        "If it falls short for replicas, raise their delay or their compression.",
        {
            "hidden": f"{JOB.rate('hidden_seconds')}"
            f" / ({JOB.rate('hidden_seconds')} + {JOB.rate('exposed_seconds')} > 0)"
        },
    ),
    graph(
        "Distance from the shared weights",
        "percentunit",
        "For replicas that send updates: how far their weights are from the shared ones when a "
        "result comes, relative to the norm of those. It should follow the learning rate.",
        {"distance": JOB.gauge("replica_distance_ratio")},
    ).no_value("not replicas"),
]

logged = [
    unanchored(
        graph(
            "Loss",
            "none",
            "What the workers give replica.log under a name with loss in it: a second's mean.",
            {"{{name}}": JOB.where('name=~".*loss.*"').by("name").gauge("logged")},
        )
    ).no_value("not logged"),
    unanchored(
        graph(
            "Other logged numbers",
            "none",
            "Whatever else the workers give replica.log: a second's mean.",
            {"{{name}}": JOB.where('name!~".*loss.*"').by("name").gauge("logged")},
        )
    ).no_value("none"),
]

kept = [
    worded(
        number(
            "End",
            "none",
            "Whether the keeper holds the job's final model. A worker resumes an unfinished job.",
            {"": KEPT.gauge("finished")},
        ),
        ("unfinished", "text"),
        ("finished", "green"),
    ).no_value("no keeper"),
    number(
        "Kept step",
        "locale",
        "The step that is safe on disk. If all workers die, the job resumes from it.",
        {"": KEPT.gauge("step")},
    ).no_value("no keeper"),
    number(
        "Kept on disk",
        "decbytes",
        "What the keeper's files of the job take.",
        {"": KEPT.gauge("bytes")},
    ).no_value("no keeper"),
    worded(
        number(
            "Keeper",
            "none",
            "While the keeper cannot store the job, as with a full disk, the job trains on.",
            {"": KEPT.gauge("failing")},
        ),
        ("healthy", "green"),
        ("failing", "red"),
    ).no_value("no keeper"),
]

HOSTS = JOB.by("rank", "host")
MEMBER = "{{rank}} on {{host}}"
paces = [
    graph(
        "Speed of each replica",
        "short",
        "The steps that it takes itself in a second. The job's steps are the fastest one's.",
        {MEMBER: HOSTS.gauge("member_steps_per_second")},
    ).no_value("in lockstep"),
    graph(
        "Share of the work",
        "percentunit",
        "By each replica's steps, and the samples in them.",
        {MEMBER: HOSTS.gauge("member_share_ratio")},
    ).no_value("not replicas"),
    graph(
        "Link of each replica",
        "Bps",
        "As the rounds have shown it. With compression auto, the slowest sets the density.",
        {MEMBER: HOSTS.gauge("member_link_bytes_per_second")},
    ).no_value("in lockstep"),
]

members = [
    graph(
        "Members",
        "short",
        "Of an elastic job. Below min_workers it waits. Those joining are getting its state.",
        {
            "members": f"{JOB.gauge('workers')} and {JOB.gauge('min_workers')}",
            "joining": JOB.gauge("joining_workers"),
            "min_workers": JOB.gauge("min_workers"),
        },
    ).no_value("not elastic"),
    graph(
        "Joins and drops",
        "short",
        "In a minute. left and failed said so; disconnected is a dead process; silent is frozen or "
        "cut off; cut_off could not reach one shard; late exceeded the job's grace.",
        {
            "joined": f"60 * {JOB.rate('joins')}",
            "{{cause}}": f"60 * {JOB.by('cause').rate('drops')}",
        },
    ).no_value("not elastic"),
    graph(
        "Transfers",
        "Bps",
        "The state that members send through the shards to workers that join or catch up.",
        {"state": JOB.rate("transferred_bytes")},
    ).no_value("not elastic"),
]

partitions = [
    graph(
        "Load by partition",
        "short",
        "Values at or above the threshold, for up to 64 partitions. dense and spardl have none.",
        {"{{partition}}": PARTITIONS.gauge("partition_load")},
    ),
    graph(
        "Partition boundaries",
        "percentunit",
        "Where in the vector each partition starts. Boundaries move to even the load.",
        {
            "{{partition}}": f"{PARTITIONS.gauge('partition_start')}"
            f" / on () group_left {JOB.gauge('vector_values')}"
        },
    ).max(1),
    graph(
        "Imbalance",
        "short",
        "The heaviest partition's load over the mean. 1 is even.",
        {"heaviest / mean": JOB.gauge("partition_imbalance_ratio")},
    ).axis_soft_min(1),
]

size = number(
    "Size",
    "short",
    "A worker is several ranks where a node is one worker.",
    {
        "workers": JOB.gauge("workers"),
        "ranks in a worker": JOB.gauge("slices"),
        "values": JOB.gauge("vector_values"),
    },
)

shards = [
    graph(
        "Traffic by shard",
        "Bps",
        "This job's, in both directions. Shards should be about level.",
        {"{{shard}}": queries.traffic(SHARDS)},
    ),
    graph(
        "Round duration by shard",
        "s",
        "The 99th percentile of the time from a round's first message to its last.",
        {"{{shard}}": SHARDS.quantile(0.99, "round_duration_seconds")},
    ),
    graph(
        "Resent messages by shard",
        "ops",
        "Workers resend after a broken connection or a shard's restart.",
        {"{{shard}}": SHARDS.rate("resent_messages")},
    ),
]

NAMED = 'thresher_job_received_bytes_total{job_name="$job"}'
# A job that has no workers is still known to its keeper.
KNOWN = '{__name__=~"thresher_job_workers|thresher_kept_step"}'
DASHBOARD = board(
    "job",
    "Whether one job's density is on target, what traffic it saves, and who is holding it up.",
    [
        choice("job", "The job's name.", KNOWN, "job_name"),
        choices("namespace", "Tells jobs of one name apart.", NAMED, "namespace"),
        choices("client", "Tells jobs of one name apart, by their key.", NAMED, "client"),
        choices("shard", "Applies to the last section only.", NAMED, "shard"),
    ],
    {
        "At a glance": [glance],
        "Density and traffic": [traffic],
        "Who is holding the job up": [stragglers, time],
        "Loss, and what the keeper holds": [logged, kept],
        "Unequal machines": [paces],
        "Elastic jobs": [members],
        "Training and selection": [training, replicas, partitions, [size]],
        "Shards": [shards],
    },
)
