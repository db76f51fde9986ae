"""Which nodes a lone job gets."""

import pytest

from drawbar_operator.placement import Summary, read_node, shares_nvlink_domain, summarize
from tests.placement.builders import foreign, node, outcome, racks, raw_node, request


def test_prefers_the_rack_that_leaves_a_larger_one_free():
    assert outcome(racks(a=3, b=2, c=1), request(2)) == ["b0", "b1"]


def test_fills_a_node_in_use_before_it_opens_an_empty_one():
    assert outcome(racks(a=2), request(1, 2), others=[foreign("a1", 5)]) == ["a1"]


def test_takes_the_block_with_fewer_racks_although_it_is_not_the_roomiest():
    #  big: 5 racks of one node      small: 2 racks of two nodes
    big = [node(f"big{n}", zone="z", block="big", rack=n) for n in range(5)]
    small = [node(f"small{n}", zone="z", block="small", rack=n // 2) for n in range(4)]
    assert outcome(big + small, request(4)) == ["small0", "small1", "small2", "small3"]


def test_nvlink_comes_before_gds_and_gds_before_closeness():
    close = [node(f"close{n}", rack="a") for n in range(2)]
    gds = [node(f"gds{n}", rack=f"g{n}", gds=True) for n in range(2)]
    nvlink = [node(f"nvlink{n}", rack=f"n{n}", nvlink=8) for n in range(2)]
    assert outcome(close + gds + nvlink, request(2)) == ["nvlink0", "nvlink1"]
    assert outcome(close + gds + nvlink[:1], request(2)) == ["gds0", "gds1"]
    assert outcome(close + gds + nvlink, request(2, nvlink="Ignored", gds="Ignored")) == ["close0", "close1"]


def test_bridged_pairs_count_as_nvlink_for_two_gpus_but_not_for_four():
    pairs = [node("pairs", 4, nvlink=2)]
    assert outcome(pairs, request(2, 2, nvlink="Required")) == ["pairs", "pairs"]
    assert "1 node without NVLink among 4 GPUs" in outcome(pairs, request(1, 4, nvlink="Required")).message


def test_the_better_peer_to_peer_path_comes_before_the_tighter_fit():
    nodes = [node("host", 4, p2p="pcie-host"), node("switch", 8, p2p="pcie-switch"), node("unknown", 4)]
    assert outcome(nodes, request(1, 4)) == ["switch"]


def test_with_no_labels_at_all_it_uses_the_fewest_nodes():
    assert outcome([node("a", 2), node("b", 4), node("c", 2), node("d", 8)], request(2, 2)) == ["b", "b"]


def test_nodes_with_no_rack_label_are_not_one_rack():
    nodes = [node("a", zone="z"), node("b", zone="z")]
    assert outcome(nodes, request(2, within="zone")) == ["a", "b"]
    assert "in one rack; the best has room for 1" in outcome(nodes, request(2, within="rack")).message


def test_nodes_of_one_nvlink_domain_share_the_levels_that_they_have_no_label_for():
    assert outcome([node("a", clique="c"), node("b", clique="c")], request(2, within="rack")) == ["a", "b"]


def test_racks_of_one_name_in_two_blocks_are_two_racks():
    nodes = [node("a", block="x", rack="1"), node("b", block="y", rack="1")]
    assert outcome(nodes, request(2, within="rack")).reason == "Unplaceable"


def test_groups_pass_over_a_domain_that_would_split_one():
    wanted = request(4, groups={"size": 2, "within": "rack"})
    assert outcome(racks(a=3, b=1, c=2), wanted) == ["a0", "a1", "c0", "c1"]


def test_gpu_models_are_never_mixed():
    wait = outcome([node("a", product="h100"), node("b", product="a100")], request(2))
    assert "GPU models are never mixed, and the best has room for 1" in wait.message


def test_a_job_without_gpus_does_not_care_about_their_models_or_faults():
    small = {"pods": "1"}
    nodes = [
        node("a", product="h100", allocatable=small),
        node("b", product="a100", allocatable=small, conditions={"GpuXid": "True"}),
    ]
    assert outcome(nodes, request(2, 0)) == ["a", "b"]


@pytest.mark.parametrize(
    ("block", "rack"),
    [
        ("cloud.google.com/gce-topology-block", "cloud.google.com/gce-topology-subblock"),
        ("topology.k8s.aws/network-node-layer-2", "topology.k8s.aws/network-node-layer-3"),
        ("oci.oraclecloud.com/rdma.network_block_id", "oci.oraclecloud.com/rdma.local_block_id"),
        ("ib.coreweave.cloud/superpod", "ib.coreweave.cloud/leafgroup"),
        ("backend.coreweave.cloud/superpod", "backend.coreweave.cloud/leafgroup"),
        ("fabric.topograph.run/tier-1", "fabric.topograph.run/tier-0"),
        ("network.topology.nvidia.com/spine", "network.topology.nvidia.com/leaf"),
    ],
)
def test_providers_labels_need_no_configuration(block, rack):
    places = {"a": "x1", "b": "y1", "c": "x2", "d": "x2"}
    nodes = [node(name, labels={block: place[0], rack: place[1]}) for name, place in places.items()]
    assert outcome(nodes, request(2)) == ["c", "d"]
    assert outcome(nodes, request(3, within="block")) == ["a", "c", "d"]


@pytest.mark.parametrize("unknown", ["", "no-imds-data"])
def test_a_label_that_means_unknown_gives_way_to_the_next_key(unknown):
    labels = {"oci.oraclecloud.com/rdma.local_block_id": unknown}
    assert "rack" not in node("a", labels=labels).domains
    assert node("a", labels=labels | {"network.topology.nvidia.com/leaf": "7"}).domains["rack"] == "7"


def test_configured_levels_replace_the_defaults():
    raw = raw_node("a", rack="default", zone="z", labels={"example.com/row": "r9"})
    assert read_node(raw, {"rack": ("example.com/row",)}).domains == {"rack": "r9", "node": "a"}


def test_the_summary_names_the_links_really_in_use():
    linked, plain = node("a", rack="1", nvlink=8, gds=True), node("b", rack="2", nvlink=2, gds=True)
    assert summarize(request(3, 4), [linked, linked, plain]) == Summary(
        3, {"rack": 2, "node": 2}, "Some", "All"
    )
    assert summarize(request(1, 0), [linked]) == Summary(1, {"rack": 1, "node": 1}, "None", "None")


def test_only_two_nodes_of_one_nvlink_domain_need_a_compute_domain():
    a, b, c = node("a", clique="1"), node("b", clique="1"), node("c", clique="2")
    assert shares_nvlink_domain([a, c, b])
    assert not shares_nvlink_domain([a, a, c, node("d"), node("e")])
