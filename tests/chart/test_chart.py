"""The chart as `helm template` renders it."""

import json

import pytest
import yaml

from drawbar_operator.settings import Settings
from e2e.cluster.paths import CHART
from e2e.cluster.shell import run
from e2e.cluster.tools import client_programs
from e2e.prometheus import RULES, dashboards

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
EVERYTHING = {part: {"enabled": True} for part in ("alerts", "serviceMonitor", "networkPolicy", "probe")}


def helm(*arguments, values, check=True):
    return run(client_programs() / "helm", *arguments, "--values=-", input=json.dumps(values), check=check)


def render(release="drawbar", **values):
    text = helm("template", release, CHART, "--namespace=ops", values=values).stdout
    return [item for item in yaml.load_all(text, yaml.CSafeLoader) if item]


def of_kind(objects, kind):
    return [item for item in objects if item["kind"] == kind]


def settings(objects):
    (container,) = of_kind(objects, "Deployment")[0]["spec"]["template"]["spec"]["containers"]
    return Settings.model_validate_json(container["env"][0]["value"])


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


def test_it_passes_helms_own_checks():
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=EVERYTHING).stdout


def test_by_default_it_needs_no_other_operators_resources_and_has_the_operators_own_defaults():
    objects = render()
    assert {item["apiVersion"] for item in objects} == {"v1", "apps/v1", "rbac.authorization.k8s.io/v1"}
    from_the_release = {"namespace", "agent_address", "trainer_image", "trainer_pull_policy"}
    assert settings(objects).model_dump(exclude=from_the_release) == Settings().model_dump(
        exclude=from_the_release
    )


def test_rendering_again_changes_nothing_and_issues_no_certificate(everything):
    assert render(**EVERYTHING) == everything
    assert not of_kind(everything, "Secret")


def test_values_reach_the_operator_as_they_were_written():
    levels = {"rack": ['odd"key: {{ x }}', "example.com/rack"]}
    image = {"repository": "registry:5000/t", "tag": "1.10", "pullSecrets": ["123"]}
    given = settings(render(levels=levels, namespaces=["007"], growAfter="1h30m", trainerImage=image))
    assert (given.levels, given.namespaces, given.timings().grow_after) == (levels, ["007"], 5400)
    assert (given.trainer_image, given.trainer_pull_secrets) == ("registry:5000/t:1.10", ["123"])


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"replicas": -1}, "replicas"),
        ({"serviceMonitor": {"enable": True}}, "enable"),
        ({"serviceMonitor": {"interval": 15}}, "interval"),
        ({"alerts": {"enabled": "false"}}, "enabled"),
        ({"dashboard": {"labels": {"grafana_dashboard": 1}}}, "grafana_dashboard"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"namespaces": "team-a"}, "namespaces"),
        ({"namespaces": [""]}, "namespaces"),
        ({"levels": {"row": ["example.com/row"]}}, "row"),
        ({"silenceTimeout": "15"}, "silenceTimeout"),
        ({"silenceTimeout": "0s"}, "silenceTimeout"),
        ({"logLevel": "info"}, "logLevel"),
        ({"probe": {"gdsHostPath": "mnt"}}, "gdsHostPath"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(values, named):
    result = helm("template", CHART, values=values, check=False)
    assert result.returncode and "schema" in result.stderr and named in result.stderr


def test_the_schema_describes_exactly_the_values_that_there_are():
    def compare(schema, values, path):
        if values and "properties" in schema:
            assert schema["properties"].keys() == values.keys(), path
            for key, value in values.items():
                compare(schema["properties"][key], value, f"{path}.{key}")

    helms_own = {"global": {}, "enabled": True}
    compare(json.loads((CHART / "values.schema.json").read_text()), DEFAULTS | helms_own, "")


def test_the_rules_and_dashboards_arrive_untouched_by_helms_templating(everything):
    assert of_kind(everything, "PrometheusRule")[0]["spec"] == yaml.safe_load(RULES.read_text())
    (shipped,) = of_kind(everything, "ConfigMap")
    assert [json.loads(text) for _, text in sorted(shipped["data"].items())] == dashboards()
    assert shipped["metadata"]["labels"]["grafana_dashboard"] == "1"
    # `kubectl apply` keeps a copy in an annotation.
    assert len(json.dumps(shipped)) < 256 * 1024


def test_the_service_monitor_leads_to_the_operators_metrics_port(everything):
    (monitor,), (service,) = of_kind(everything, "ServiceMonitor"), of_kind(everything, "Service")
    pod = of_kind(everything, "Deployment")[0]["spec"]["template"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    targets = {port["name"]: port["targetPort"] for port in service["spec"]["ports"]}
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    assert ports[targets[monitor["spec"]["endpoints"][0]["port"]]] == settings(everything).http_port


def test_monitoring_objects_take_the_labels_that_select_them():
    labelled = {"enabled": True, "labels": {"release": "true"}}
    objects = render(alerts=labelled, serviceMonitor=labelled, dashboard=labelled)
    selected = {item["kind"] for item in objects if item["metadata"]["labels"].get("release") == "true"}
    assert selected == {"PrometheusRule", "ServiceMonitor", "ConfigMap"}


def test_with_namespaces_it_can_change_nothing_elsewhere():
    objects = render(namespaces=["a", "b"])
    rules = {role["metadata"]["name"]: role["rules"] for role in of_kind(objects, "ClusterRole")}
    everywhere = [
        rule for b in of_kind(objects, "ClusterRoleBinding") for rule in rules[b["roleRef"]["name"]]
    ]
    writable = [rule["resources"] for rule in everywhere if set(rule["verbs"]) - {"get", "list", "watch"}]
    assert writable == [["tokenreviews"]]
    assert {binding["metadata"]["namespace"] for binding in of_kind(objects, "RoleBinding")} == {
        "a",
        "b",
        "ops",
    }


@pytest.mark.parametrize("release", ["1", "a.b", "x" * 53])
def test_any_release_name_gives_a_service_that_agents_can_dial(release):
    objects = render(release)
    name = of_kind(objects, "Service")[0]["metadata"]["name"]
    assert name[0].isalpha() and "." not in name and len(name) <= 63
    assert settings(objects).agent_address == f"{name}.ops.svc:8443"
