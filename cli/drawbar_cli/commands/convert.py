"""`drawbar convert`."""

import shlex

import click

from drawbar_cli.errors import BadInput
from drawbar_cli.terminal import printable


@click.command()
@click.argument("file")
@click.option("--entrypoint", default="", help="The image's entrypoint, for a container with no command.")
def command(file: str, entrypoint: str) -> None:
    """Print a Kubeflow PyTorchJob as a TrainingJob.

    What cannot be carried over is named on standard error. Other objects in FILE are printed as they
    are. FILE may be - for standard input.
    """
    from drawbar_api.job import InvalidJob
    from drawbar_api.manifests import read_documents
    from drawbar_api.slips import describe_slips
    from drawbar_cli.kubeflow.dependence import remarks_on_labels
    from drawbar_cli.kubeflow.printing import to_yaml
    from drawbar_cli.kubeflow.translate import translate

    try:
        words, documents = shlex.split(entrypoint), read_documents(file)
    except InvalidJob as error:
        raise BadInput(printable(str(error))) from None
    except ValueError as error:
        raise BadInput(f"--entrypoint: {error}") from None
    positions = [at for at, document in enumerate(documents) if document["kind"] == "PyTorchJob"]
    if not positions:
        raise BadInput(f"{file}: no object of kind PyTorchJob")
    remarks = [
        f"object {at + 1}: {remark}"
        for at, document in enumerate(documents)
        if at not in positions
        for remark in remarks_on_labels(document)
    ]
    for at in positions:
        if slips := describe_slips(documents[at]):
            raise BadInput(printable(f"{file}: object {at + 1}: {slips}"))
        try:
            documents[at], notes = translate(documents[at], words)
        except InvalidJob as error:
            raise BadInput(printable(f"{file}: object {at + 1}: {error}")) from None
        remarks += [f"{documents[at]['metadata']['name']}: {note}" for note in notes]
    click.echo(to_yaml(documents).encode(), nl=False)  # kubectl reads UTF-8, whatever the locale
    for remark in remarks:
        click.echo(printable(remark), err=True)
