import json
from typing import NamedTuple

from drawbar.checkpoint.boxes import Box
from drawbar.checkpoint.holdings import Holding, describe, read_description
from drawbar.checkpoint.plan import assign, pieces_of, shares


class Plan(NamedTuple):
    tensors: dict
    pieces: list  # for each rank


def by_rows(name, shape, rank, ranks):
    return Holding(name, "float32", shape, Box.whole(shape).split_rows(ranks)[rank], False)


def replica(name, *shape):
    return Holding(name, "float32", shape, Box.whole(shape), False)


def sent(message):
    return json.loads(json.dumps(message))


def planned(held_by_rank, differing=None):
    """As rank 0 makes it, and as each rank then understands it."""
    known = {}
    holdings = [read_description(sent(describe(held)), known) for held in held_by_rank]
    tensors = assign(holdings, differing or [()] * len(holdings))
    answers = sent(shares(tensors, [catalogue for catalogue, _ in holdings]))
    names = [[holding.name for holding in held] for held in held_by_rank]
    return Plan(tensors, [pieces_of(*rank) for rank in zip(names, answers, strict=True)])
