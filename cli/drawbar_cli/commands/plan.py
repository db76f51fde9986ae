import json

import click

from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.kube import Kube, Refused, cluster_options


@click.command()
@click.argument("job_file", metavar="JOB")
@click.option("--nodes", metavar="FILE", help="Output of `kubectl get nodes -o json` or `-o yaml`.")
@click.option("--pods", metavar="FILE", help="Output of `kubectl get pods -A -o json` or `-o yaml`.")
@click.option(
    "--level",
    "levels",
    metavar="LEVEL=KEY[,KEY]",
    multiple=True,
    help="The node labels of a level, if the chart's values replace the defaults.",
)
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text")
@cluster_options
def command(
    job_file: str, nodes: str | None, pods: str | None, levels: tuple[str, ...], output: str, kube: Kube
) -> None:
    """Show where the job in a manifest would go, or why not.

    With --nodes no cluster is needed. Waiting jobs and preemption are left out of account.
    """
    from rich.console import Console

    from drawbar_api.job import InvalidJob
    from drawbar_api.manifests import only_job
    from drawbar_cli.planning.drawing import draw
    from drawbar_cli.planning.planner import make_plan
    from drawbar_cli.planning.sources import Sources
    from drawbar_operator.pods import BadTemplate

    try:
        sources = Sources(kube, job_file, nodes, pods)
        job = only_job(sources.documents[job_file], job_file)
        namespace = job.metadata.namespace
        if "namespace" not in job.metadata.model_fields_set:
            namespace = kube.namespace if sources.live else kube.given_namespace or namespace
        elif kube.given_namespace not in (None, namespace):
            raise BadInput(f"{job_file}: metadata.namespace is {namespace}, not {kube.given_namespace}")
        plan = make_plan(job, namespace, sources, _read_levels(levels))
    except (InvalidJob, BadTemplate) as error:
        raise BadInput(str(error)) from None
    except Refused as error:
        if error.status != 403:
            raise
        advice = "plan reads the whole cluster's nodes, pods and volumes. With --nodes it reads files instead"
        raise BadInput(f"{error.message}\n{advice}") from None

    if output == "json":
        answer = {"placed": bool(plan.workers), "workers": [node.name for node in plan.workers]}
        if plan.request.spares:
            answer["spares"] = [node.name for node in plan.spares]
        click.echo(json.dumps(answer | {"reason": plan.reason}))
    else:
        console = Console()
        if not console.is_terminal:
            console.width = 1000
        console.print(draw(job.metadata.name, plan))
    if not plan.workers:
        raise click.exceptions.Exit(AnswerIsNo.exit_code)


def _read_levels(options: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    from drawbar_operator.placement import DEFAULT_LEVELS

    given: dict[str, tuple[str, ...]] = {}
    for option in options:
        level, equals, keys = option.partition("=")
        if not equals or level not in DEFAULT_LEVELS:
            raise BadInput(f"--level {option!r}: give LEVEL=KEY, with one of {', '.join(DEFAULT_LEVELS)}")
        given[level] = (*given.get(level, ()), *keys.replace(",", " ").split())
    return {**DEFAULT_LEVELS, **given}
