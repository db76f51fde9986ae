"""The few kinds of panel that both dashboards are made of. Queries are given by legend."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, prometheus, statetimeline, timeseries
from grafana_foundation_sdk.builders import dashboard as boards
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

JOB_DASHBOARD = "drawbar-job"
SOURCE = options.DataSourceRef("prometheus", "${datasource}")
PHASE_COLOURS = {
    "Queued": "yellow",
    "Starting": "light-blue",
    "Running": "green",
    "Recovering": "orange",
    "Suspended": "purple",
    "Succeeded": "blue",
    "Failed": "red",
}

Queries = Mapping[str, str]
P = TypeVar("P", stats.Panel, timeseries.Panel, statetimeline.Panel, tables.Panel)


def board(uid: str, title: str, rows: Mapping[str, Sequence[Builder[models.Panel]]]) -> boards.Dashboard:
    others = boards.DashboardLink("Drawbar").type(models.DashboardLinkType.DASHBOARDS).tags(["drawbar"])
    result = (
        boards.Dashboard(title)
        .uid(uid)
        .tags(["drawbar"])
        .refresh("30s")
        .time("now-6h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True))
        .with_variable(boards.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for name, panels in rows.items():
        result.with_row(boards.Row(name))
        for panel in panels:
            result.with_panel(panel)
    for number, built in enumerate(result.build().panels or [], 1):
        built.id_val = number
    return result


def variable(name: str, label: str, series: str) -> boards.QueryVariable:
    return (
        boards.QueryVariable(name)
        .label(label)
        .datasource(SOURCE)
        .query(f"label_values({series}, {name})")
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(models.VariableSort.ALPHABETICAL_ASC)
    )


def stat(title: str, query: str, unit: str = "short", about: str = "", width: int = 4) -> stats.Panel:
    panel = _fill(stats.Panel(), title, about, [_query(query).instant()])
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    plain = panel.color_mode(options.BigValueColorMode.NONE).graph_mode(options.BigValueGraphMode.NONE)
    return plain.reduce_options(last).unit(unit).no_value("–").span(width).height(4)


def words(title: str, legend: str, query: str, width: int = 4) -> stats.Panel:
    """Shows a series' labels rather than its value."""
    panel = stat(title, query, width=width).text_mode(options.BigValueTextMode.NAME)
    return panel.targets([_query(query).instant().legend_format(legend).ref_id("A")])


def graph(
    title: str, queries: Queries, unit: str = "short", about: str = "", width: int = 8
) -> timeseries.Panel:
    targets = [_query(query).range().legend_format(legend) for legend, query in queries.items()]
    legend = common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM)
    panel = _fill(timeseries.Panel(), title, about, targets).legend(legend)
    return panel.show_points(options.VisibilityMode.NEVER).unit(unit).span(width).height(8)


def counts(
    title: str, queries: Queries, unit: str = "short", about: str = "", width: int = 8
) -> timeseries.Panel:
    """For what changes in steps."""
    panel = graph(title, queries, unit, about, width)
    return panel.line_interpolation(options.LineInterpolation.STEP_AFTER).min(0)


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL)).fill_opacity(50).min(0)


def phase_timeline(current_phase: str) -> statetimeline.Panel:
    """One band, coloured by phase. A band shows values, so each phase becomes a number and back."""
    numbered = list(enumerate(PHASE_COLOURS.items(), 1))
    terms = (
        f"{number} * max({current_phase.replace('PHASE', phase)} == 1)" for number, (phase, _) in numbered
    )
    names = {str(number): models.ValueMappingResult(phase, colour) for number, (phase, colour) in numbered}
    target = _query(" or ".join(terms)).range().legend_format("phase")
    panel = _fill(statetimeline.Panel(), "Phase", "", [target]).mappings([models.ValueMap(names)])
    panel.color_scheme(boards.FieldColor().mode(models.FieldColorModeId.FIXED))
    return panel.legend(common.VizLegendOptions().show_legend(False)).span(24).height(4)


def job_table(title: str, columns: Mapping[str, tuple[str, str]], phase: str) -> tables.Panel:
    """A row for each job that links to its dashboard. Each column is a query and a unit."""
    queries = [phase, *(query for query, _ in columns.values())]
    panel = _fill(
        tables.Panel(), title, "", [_query(q).instant().format(PromQueryFormat.TABLE) for q in queries]
    )
    headings = {f"Value #{letter}": name for letter, name in zip(ascii_uppercase[1:], columns, strict=False)}
    headings = {"job_namespace": "Namespace", "job_name": "Job", "phase": "Phase"} | headings
    layout = {
        "excludeByName": {"Time": True, "Value #A": True},
        "indexByName": {name: index for index, name in enumerate(headings)},
        "renameByName": headings,
    }
    panel.with_transformation(models.DataTransformerConfig("merge", options={}))
    panel.with_transformation(models.DataTransformerConfig("organize", options=layout))
    for name, (_, unit) in columns.items():
        panel.override_by_name(name, [models.DynamicConfigValue("unit", unit)])
    chosen = "var-job_namespace=${__data.fields.Namespace}&var-job_name=${__data.fields.Job}"
    link = {"title": "This job", "url": f"/d/{JOB_DASHBOARD}?${{datasource:queryparam}}&{chosen}"}
    return panel.override_by_name("Job", [models.DynamicConfigValue("links", [link])]).span(24).height(10)


def _query(expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression)


def _fill(panel: P, title: str, about: str, targets: Sequence[prometheus.Dataquery]) -> P:
    for letter, target in zip(ascii_uppercase, targets, strict=False):
        panel.with_target(target.ref_id(letter))
    return panel.title(title).description(about).datasource(SOURCE)
