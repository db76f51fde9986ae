import time

import click

from drawbar_cli.errors import AnswerIsNo, BadInput
from drawbar_cli.kube import Kube, cluster_options


@click.command("status")
@click.argument("name", required=False)
@click.option(
    "-w", "--watch", is_flag=True, help="Keep it up to date, with a loss curve, until the job ends."
)
@click.option("-A", "--all-namespaces", is_flag=True, help="List the jobs of every namespace.")
@click.option("-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True)
@cluster_options
def command(kube: Kube, name: str | None, watch: bool, all_namespaces: bool, output: str) -> None:
    """Show a job in the cluster, or list them all.

    Exit status 1 if the job NAME has failed.
    """
    if name is None:
        _list(kube, None if all_namespaces else kube.namespace, watch, output)
    elif all_namespaces:
        raise BadInput("give a job's name or --all-namespaces, not both")
    else:
        _describe(kube, name, watch, output)


def _list(kube: Kube, namespace: str | None, keep_watching: bool, output: str) -> None:
    from drawbar_cli.jobs import access, view, watch

    if keep_watching:
        watch.watch_all(kube, namespace, output)
        return
    jobs = access.find_all(kube, namespace)
    if output == "json":
        click.echo(watch.as_json(watch.job_list(jobs), indent=2))
    elif jobs:
        watch.show(watch.open_console(), view.listing(jobs, namespace is None, time.time()))
    else:
        click.echo(f"No jobs in {f'namespace {namespace}' if namespace else 'any namespace'}.", err=True)


def _describe(kube: Kube, name: str, keep_watching: bool, output: str) -> None:
    from drawbar_cli.jobs import access, view, watch

    job = access.find(kube, name)
    if keep_watching:
        job = watch.watch_one(kube, job, output)
    elif output == "json":
        click.echo(watch.as_json(job.raw, indent=2))
    else:
        watch.show(watch.open_console(), view.detail(job, watch.visible_workers(kube, job), time.time()))
    if job.status.phase == "Failed":
        raise AnswerIsNo(f"{job.name} has failed")
