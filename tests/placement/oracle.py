"""The rules of placement stated a second time, plainly and slowly, with random clusters to try them on."""

from collections import Counter
from itertools import combinations_with_replacement

from tests.placement.builders import GPU, node

LEVELS = ["zone", "block", "rack", "nvlinkDomain", "node"]
P2P = ["none", "pcie-host", "pcie-switch"]


def random_nodes(rng, count, variety=2):
    """Each cluster has its own share of missing labels, so that some are tidy and some are not."""
    missing = {level: rng.choice([0, 0, 0.3, 1]) for level in ["zone", "block", "rack", "clique"]}
    products = rng.choice([["h100"], ["h100"], ["h100", "a100", None]])
    sizes = rng.choice([[8], [2, 4], [0, 1, 2, 3, 4, 6, 8]])
    return [
        node(
            f"n{number}",
            rng.choice(sizes),
            product=rng.choice(products),
            nvlink=rng.choice([None, 1, 2, 8, 8]),
            p2p=rng.choice([None, "nvlink", *P2P]),
            gds=rng.choice([None, False, True, True]),
            **{level: rng.randrange(variety) for level, share in missing.items() if rng.random() >= share},
        )
        for number in range(count)
    ]


def random_placement(rng, count, groups=True):
    placement = {
        "nvlink": rng.choice(["Required", "Preferred", "Preferred", "Ignored", "Ignored"]),
        "gds": rng.choice(["Required", "Preferred", "Preferred", "Ignored", "Ignored"]),
        "within": rng.choice([None] * 7 + LEVELS),
    }
    if groups and rng.random() < 0.4:
        size = rng.choice([size for size in range(1, count + 1) if count % size == 0])
        placement["groups"] = {"size": size, "within": rng.choice(LEVELS)}
    return placement


def domain(one, level):
    """Its labels down to `level`, and where that has none, down to the first narrower one that has."""
    labels = [one.domains.get(name) for name in LEVELS]
    end = next(depth for depth in range(LEVELS.index(level), len(LEVELS)) if labels[depth] is not None)
    return tuple(labels[: end + 1])


def has_nvlink(one, gpus):
    return int(one.labels.get("drawbar.dev/nvlink-size", 1)) >= gpus


def has_gds(one):
    return one.labels.get("drawbar.dev/gds") == "true"


def will_do(one, gpus, placement):
    return (
        one.allocatable[GPU] >= gpus
        and (placement["nvlink"] != "Required" or has_nvlink(one, gpus))
        and (placement["gds"] != "Required" or has_gds(one))
    )


def is_legal(workers, gpus, placement):
    """`workers` has each worker's node, by index."""

    def together(nodes, level):
        return len({domain(one, level) for one in nodes}) == 1

    load = Counter(one.name for one in workers)
    groups = placement.get("groups") or {"size": 1, "within": "node"}
    size = groups["size"]
    return (
        all(
            will_do(one, gpus, placement) and load[one.name] * gpus <= one.allocatable[GPU] for one in workers
        )
        and len({one.gpu_product for one in workers}) == 1
        and (not placement["within"] or together(workers, placement["within"]))
        and len(workers) % size == 0
        and all(together(workers[at : at + size], groups["within"]) for at in range(0, len(workers), size))
    )


def rank(workers, nodes, gpus, placement):
    """Lower is better."""
    used = list({one.name: one for one in workers}.values())
    on_nvlink = placement["nvlink"] == "Preferred" and all(has_nvlink(one, gpus) for one in used)
    on_gds = placement["gds"] == "Preferred" and all(map(has_gds, used))
    rivals = [
        one
        for one in nodes
        if will_do(one, gpus, placement)
        and one.gpu_product == used[0].gpu_product
        and (has_nvlink(one, gpus) or not on_nvlink)
        and (has_gds(one) or not on_gds)
    ]
    spanned = {level: {domain(one, level) for one in used} for level in LEVELS}
    return (
        not on_nvlink,
        not on_gds,
        [len(spanned[level]) for level in LEVELS],
        [sum(one.labels.get("drawbar.dev/p2p", "none") == path for one in used) for path in P2P],
        [
            sum(one.allocatable[GPU] for one in rivals if domain(one, level) in spanned[level])
            for level in reversed(LEVELS)
        ],
    )


def every_placement(nodes, count, gpus, placement):
    usable = [one for one in nodes if will_do(one, gpus, placement)]
    usable.sort(key=lambda one: [repr(domain(one, level)) for level in LEVELS])
    return [each for each in combinations_with_replacement(usable, count) if is_legal(each, gpus, placement)]
