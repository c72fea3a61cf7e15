"""The PromQL that both dashboards share.

Every shard counts its own part of a job, so counters are summed. A job's gauges come from its lead
shard, or are the same on all, so they take the maximum. Neither depends on the number of shards.
"""

from dataclasses import dataclass, replace

WINDOW = "[$__rate_interval]"


@dataclass(frozen=True)
class Scope:
    """Some series, and the labels that their results keep. Names go without the prefix."""

    prefix: str
    matchers: str
    labels: tuple[str, ...] = ()

    def by(self, *labels: str) -> "Scope":
        return replace(self, labels=self.labels + labels)

    def where(self, matcher: str) -> "Scope":
        return replace(self, matchers=f"{self.matchers}, {matcher}")

    def series(self, name: str) -> str:
        return f"{self.prefix}{name}{{{self.matchers}}}"

    def aggregate(self, operator: str, expression: str) -> str:
        grouping = f" by ({', '.join(self.labels)}) " if self.labels else ""
        return f"{operator}{grouping}({expression})"

    def gauge(self, name: str) -> str:
        return self.aggregate("max", self.series(name))

    def rate(self, name: str) -> str:
        return self.aggregate("sum", f"rate({self.series(name + '_total')}{WINDOW})")

    def quantile(self, quantile: float, name: str) -> str:
        buckets = self.by("le").aggregate("sum", f"rate({self.series(name + '_bucket')}{WINDOW})")
        return f"histogram_quantile({quantile}, {buckets})"


def density(jobs: Scope) -> str:
    return f"{jobs.rate('selected_values')} / {jobs.rate('offered_values')}"


def density_against_target(jobs: Scope) -> str:
    # The target falls during a warm-up, so it is averaged over the same window as the density.
    target = f"avg_over_time({jobs.series('target_density_ratio')}{WINDOW})"
    return f"{density(jobs)} / {jobs.aggregate('max', target)}"


def traffic(scope: Scope) -> str:
    return f"({scope.rate('received_bytes')} + {scope.rate('sent_bytes')})"


def traffic_saved(jobs: Scope) -> str:
    return f"1 - {traffic(jobs)} / (2 * {jobs.rate('dense_bytes')} > 0)"


def time_lost(jobs: Scope) -> str:
    """The share of wall time that a job loses to each rank."""
    return jobs.by("rank").rate("rank_lag_seconds")
