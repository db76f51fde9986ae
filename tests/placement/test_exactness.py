"""Seeded random clusters, against an exhaustive search and against a knapsack with no shortcuts."""

import random
from itertools import combinations_with_replacement, groupby

import pytest

from drawbar_operator.placement import Grant, Wait
from drawbar_operator.placement.solver import solve
from drawbar_operator.placement.tree import Offer, build_tree
from tests.placement import oracle
from tests.placement.builders import GPU, decide, holding, outcome, request, where


@pytest.mark.parametrize("groups", [False, True], ids=["without groups", "with groups"])
def test_the_result_equals_an_exhaustive_search(groups):
    placed = refused = 0
    for seed in range(600):
        rng = random.Random(seed)
        nodes = oracle.random_nodes(rng, rng.randint(1, 8))
        count, gpus = rng.randint(1, 6), rng.choice([1, 2, 2, 4])
        placement = oracle.random_placement(rng, count, groups)
        legal = oracle.every_placement(nodes, count, gpus, placement)

        result = outcome(nodes, request(count, gpus, **placement))

        if not legal:
            assert isinstance(result, Wait), seed
            refused += 1
            continue
        assert not isinstance(result, Wait), (seed, result)
        by_name = {one.name: one for one in nodes}
        workers = [by_name[name] for name in result]
        assert len(workers) == count and oracle.is_legal(workers, gpus, placement), seed
        best = min(oracle.rank(each, nodes, gpus, placement) for each in legal)
        assert oracle.rank(workers, nodes, gpus, placement) == best, seed
        for level in oracle.LEVELS:
            runs = [key for key, _ in groupby(oracle.domain(one, level) for one in workers)]
            assert len(runs) == len(set(runs)), (seed, "a domain's workers are not consecutive")
        placed += 1
    assert min(placed, refused) > 150


def plain_knapsack(domain, most):
    """The least cost for each number of workers that the domain can take."""
    if domain.node:
        costs = dict.fromkeys(range(min(domain.capacity, most) + 1), 0)
    else:
        costs = {0: 0}
        for child in domain.children:
            options, merged = plain_knapsack(child, most), {}
            for load, cost in costs.items():
                for more, more_cost in options.items():
                    if load + more <= most:
                        merged[load + more] = min(cost + more_cost, merged.get(load + more, cost + more_cost))
            costs = merged
    return {load: load and cost + domain.cost for load, cost in costs.items() if load % domain.grain == 0}


def test_no_shortcut_of_the_solver_changes_the_cost_on_larger_clusters():
    solved = 0
    for seed in range(400):
        rng = random.Random(seed)
        nodes = oracle.random_nodes(rng, rng.randint(10, 70), variety=rng.randint(2, 5))
        offers = [Offer(one, gpus // 2, gpus) for one in nodes if (gpus := one.allocatable[GPU]) > 1]
        grain = rng.choice([1, 1, 2, 3])
        wanted = request(grain, 2, groups={"size": grain, "within": rng.choice(oracle.LEVELS)})
        held = {name for one in rng.sample(nodes, rng.choice([0, 0, 1, 5])) for name in one.path}
        tree = build_tree(wanted, offers, grain, held)
        if not tree.capacity:
            continue
        count = grain * rng.randint(1, min(tree.capacity, 60) // grain)
        expected = plain_knapsack(tree, count)[count]

        cost, chosen = solve(tree, count)

        assert cost == expected and len(chosen) == count, seed
        assert all(chosen.count(one) * 2 <= one.allocatable[GPU] for one in chosen), seed
        solved += 1
    assert solved > 300


def test_replacements_keep_every_constraint_and_add_as_few_domains_as_can_be():
    replaced = 0
    for seed in range(700):
        rng = random.Random(seed)
        nodes = oracle.random_nodes(rng, rng.randint(3, 8))
        by_name = {one.name: one for one in nodes}
        count, gpus = rng.randint(2, 6), rng.choice([1, 2, 4])
        placement = oracle.random_placement(rng, count)
        first = outcome(nodes, request(count, gpus, **placement))
        if isinstance(first, Wait):
            continue
        lost = rng.choice(first)
        left = [None if name == lost or rng.random() < 0.2 else name for name in first]
        survivors = [by_name[name] for name in left if name]
        rest = [one for one in nodes if one.name != lost]
        additions = combinations_with_replacement(rest, left.count(None))
        whole = [sorted([*survivors, *more], key=lambda one: one.path) for more in additions]
        legal = [each for each in whole if oracle.is_legal(each, gpus, placement)]

        decision = decide(rest, holding("job", request(count, gpus, **placement), left))["job"]

        if not isinstance(decision, Grant):
            assert not legal, seed
            continue
        workers = [by_name[name] for name in where(decision)]
        assert len(workers) == count and oracle.is_legal(workers, gpus, placement), seed
        if "groups" not in placement:
            assert all(name in (None, slot.node) for name, slot in zip(left, decision.workers, strict=True))
            best = min(oracle.rank(each, rest, gpus, placement)[:3] for each in legal)
            assert oracle.rank(workers, rest, gpus, placement)[:3] == best, seed
        replaced += 1
    assert replaced > 150
