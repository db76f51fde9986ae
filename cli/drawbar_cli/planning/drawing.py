"""A plan as a tree of the chosen domains, or of the causes against it."""

from collections import Counter, defaultdict

from rich.text import Text
from rich.tree import Tree

from drawbar_cli.planning.planner import Plan
from drawbar_cli.terminal import printable
from drawbar_operator.placement import LEVELS, Node, shares_nvlink_domain, summarize
from drawbar_operator.placement.explain import plural


def draw(name: str, plan: Plan) -> Tree:
    if not plan.workers:
        tree = Tree(_plain(f"{name} cannot be placed"))
        for cause in plan.reason.split("; "):
            tree.add(_plain(cause))
        return tree

    tree = Tree(_plain(_headline(name, plan)))
    indices = defaultdict(list)
    for index, node in enumerate(plan.workers):
        indices[node.name].append(index)
    spares = Counter(node.name for node in plan.spares)
    branches: dict[str, Tree] = {}
    for node in {node.name: node for node in plan.workers + plan.spares}.values():
        parent = tree
        for level, domain in zip(LEVELS[:-1], node.path, strict=False):
            if level in node.domains:
                if domain not in branches:
                    branches[domain] = parent.add(_plain(f"{level} {node.domains[level]}"))
                parent = branches[domain]
        parent.add(_plain(_leaf(node, indices[node.name], spares[node.name], plan.request.worker.gpus)))
    return tree


def _headline(name: str, plan: Plan) -> str:
    request = plan.request
    summary = summarize(request, plan.workers)
    workers = plural(request.count, "worker")
    if summary.workers < request.count:
        workers = f"{summary.workers} of {workers}"
    if request.spares:
        workers += f" and {len(plan.spares)} of {plural(request.spares, 'spare')}"
    spans = ", ".join(plural(count, level) for level, count in summary.spans.items())
    links = f"; NVLink: {summary.nvlink}; GDS: {summary.gds}" if request.worker.gpus else ""
    if request.worker.gpus and shares_nvlink_domain(plan.workers):
        links += "; NVLink between nodes"
    return f"{name}: {workers} in {spans}{links}"


def _leaf(node: Node, indices: list[int], spares: int, gpus: int) -> str:
    pods = []
    if indices:
        pods.append(f"worker {indices[0]}" if len(indices) == 1 else f"workers {indices[0]}-{indices[-1]}")
    if spares:
        pods.append(plural(spares, "spare"))
    features = [node.gpu_product, node.nvlink_size > 1 and f"NVLink x{node.nvlink_size}", node.gds and "GDS"]
    described = ", ".join(feature for feature in features if feature) if gpus else ""
    return f"{node.name}: {', '.join(pods)}" + (f" ({described})" if described else "")


def _plain(text: str) -> Text:
    """Names come from files, so they are neither markup nor terminal codes."""
    return Text(printable(text))
