"""The look that both dashboards share, in terms of Grafana's builders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stat.Panel | table.Panel | timeseries.Panel
P = TypeVar("P", stat.Panel, table.Panel, timeseries.Panel)
Queries = Mapping[str, str]  # By legend.
Colours = Sequence[tuple[float | None, str]]  # Each from that value upwards.

SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")

PLAIN: Colours = ((None, "text"),)
# Red is where the alerts fire.
ON_TARGET: Colours = [
    (None, "red"),
    (0.75, "orange"),
    (0.9, "green"),
    (1.1, "orange"),
    (1.25, "red"),
]
TIME_LOST: Colours = [(None, "green"), (0.1, "orange"), (0.2, "red")]
WAITED: Colours = [(None, "green"), (1, "orange"), (120, "red")]


def _thresholds(colours: Colours) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(value, colour) for value, colour in colours]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _targets(queries: Queries) -> list[prometheus.Dataquery]:
    return [
        prometheus.Dataquery().datasource(SOURCE).ref_id(name).legend_format(legend).expr(query)
        for name, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False)
    ]


def _fill(panel: P, title: str, description: str, targets: list[prometheus.Dataquery]) -> P:
    return panel.title(title).description(description).datasource(SOURCE).targets([*targets])


def number(
    title: str, unit: str, description: str, queries: Queries, colours: Colours = PLAIN
) -> stat.Panel:
    """The present value, under its legend if it has one."""
    named = any(queries)
    return (
        _fill(stat.Panel(), title, description, [each.instant() for each in _targets(queries)])
        .unit(unit)
        .height(4)
        .thresholds(_thresholds(colours))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(style.BigValueGraphMode.NONE)
        .text_mode(style.BigValueTextMode.VALUE_AND_NAME if named else style.BigValueTextMode.VALUE)
    )


def graph(title: str, unit: str, description: str, queries: Queries) -> timeseries.Panel:
    tooltip = common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI)
    return (
        _fill(timeseries.Panel(), title, description, [each.range() for each in _targets(queries)])
        .unit(unit)
        .height(8)
        .axis_soft_min(0)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(tooltip.sort(style.SortOrder.DESCENDING))
    )


def worded(panel: stat.Panel, *meanings: tuple[str, str]) -> stat.Panel:
    """Shows a text in a colour in place of each of the values 0, 1 and so on."""
    results = {
        str(value): model.ValueMappingResult(text, colour)
        for value, (text, colour) in enumerate(meanings)
    }
    return panel.mappings([model.ValueMap(options=results)])


def unanchored(panel: timeseries.Panel) -> timeseries.Panel:
    """For values whose changes matter, and not their distance from zero."""
    panel.build().field_config.defaults.custom.axis_soft_min = None  # type: ignore[union-attr]
    return panel


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(style.StackingMode.NORMAL)
    return panel.stacking(stacking).fill_opacity(60).line_width(0)


def logarithmic(panel: timeseries.Panel) -> timeseries.Panel:
    scale = common.ScaleDistributionConfig().type(style.ScaleDistribution.LOG).log(10)
    return panel.scale_distribution(scale).axis_soft_min(1000)


def dotted(panel: timeseries.Panel) -> timeseries.Panel:
    """For values that name something, between which a line would mean nothing."""
    return panel.draw_style(style.GraphDrawStyle.POINTS).decimals(0)


@dataclass(frozen=True)
class Column:
    title: str
    unit: str
    query: str
    colours: Colours = PLAIN


def listing(title: str, description: str, *columns: Column) -> table.Panel:
    """A line for each set of labels, which must be the same in all the columns."""
    targets = _targets({column.title: column.query for column in columns})
    panel = (
        _fill(table.Panel(), title, description, targets)
        .height(8)
        .with_transformation(model.DataTransformerConfig("merge", options={}))
        .with_transformation(
            model.DataTransformerConfig("organize", options={"excludeByName": {"Time": True}})
        )
    )
    for target, column in zip(targets, columns, strict=True):
        name = target.instant().format(PromQueryFormat.TABLE).build().ref_id
        properties = {
            "displayName": column.title,
            "unit": column.unit,
            "thresholds": _thresholds(column.colours).build(),
            "custom.cellOptions": {"type": "color-text"},
        }
        panel.override_by_name(
            f"Value #{name}", [model.DynamicConfigValue(*each) for each in properties.items()]
        )
    return panel


def choice(name: str, description: str, series: str, label: str) -> dashboard.QueryVariable:
    """A variable that holds one of a label's values."""
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .description(description)
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def choices(name: str, description: str, series: str, label: str) -> dashboard.QueryVariable:
    """One that holds several. It starts at All, which also matches series without the label."""
    return (
        choice(name, description, series, label)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(model.VariableOption(text="All", value="$__all"))
    )


def board(
    name: str,
    description: str,
    variables: Sequence[dashboard.QueryVariable],
    sections: Mapping[str, Sequence[Sequence[Panel]]],
) -> model.Dashboard:
    """Each section is lines of panels, and a line's panels share its width."""
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    others = dashboard.DashboardLink("thresher").type(model.DashboardLinkType.DASHBOARDS)
    # The builder's default hides the link in a menu, and it offers no other.
    others.build().placement = None  # type: ignore[assignment]
    builder = (
        dashboard.Dashboard(f"thresher / {name}")
        .uid(f"thresher-{name}")
        .description(description)
        .tags(["thresher"])
        .link(others.tags(["thresher"]).keep_time(True))
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .variables([source, *variables])
    )
    ids = count(1)
    for title, lines in sections.items():
        builder.with_row(dashboard.Row(title).id(next(ids)))
        for line in lines:
            for panel in line:
                builder.with_panel(panel.id(next(ids)).span(24 // len(line)))
    return builder.build()
