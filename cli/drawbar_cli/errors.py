"""The two ways in which a command ends early."""

import click


class AnswerIsNo(click.ClickException):
    exit_code = 1


class BadInput(click.ClickException):
    exit_code = 2
