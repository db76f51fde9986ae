"""Each file is read by the real kubectl too, and the two must agree."""

import json
import subprocess

import pytest

from drawbar_api.manifests import BadManifest, read_documents, read_job
from drawbar_api.slips import describe_slips
from e2e.cluster.tools import client_programs

HEAD = "apiVersion: example.com/v1\nkind: Thing\nmetadata: {name: a}\n"
JSON = '{"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": "j"}, "v": [1.0, 3e-4, "é"]}'
JOB = """\
apiVersion: drawbar.dev/v1alpha1
kind: TrainingJob
metadata: {name: a}
spec:
  workers: {count: 2.0}
  train:
    model: {pretrained: some/model}
    data: {sample: yes}
    steps: 1e3
    optimizer: {learningRate: 3e-4}
"""
SCALARS = """
    3e-4 3E4 1.0 2. .5 +.5 -.5 0.1e1 1e21 1e 1e+ 1e400 -1 +1 0 00 -0 0o17 017 -017 089 0x1F 0X1f 0x 0b11 -0b11
    1_000 1_0.5 _1 1_ 123456789012345678901234 1:30 1:30.5 2027-01-05 2027-01-05T10:00:00Z 1.2.3 40Gi 15m
    yes No on OFF y N True tRue ~ null NULL = << '3' "no" {a:1} [a:b,http://x]
""".split()  # noqa: SIM905
STRUCTURES = [
    *["", "!!str 1", "!!float 1", '!!int "1"', "!!binary aGk=", "!foo 3", "!!timestamp 2027-01-05"],
    *["{1: a, true: b, 1.5: c}", "{a: 1, a: 2}", "{'<<': 1}", "&x {a: 1}", "*x", "{<<: *x, a: 3}"],
    *["{a: 3, <<: *x}", "{<<: [{a: 2}, *x, {b: 2}]}", "|\n  one\n  two", ">-\n  one\n  two"],
]
TEXT = HEAD + "v: |\n  é\n  two\n"
FILES = {
    "scalars": (HEAD + "v:\n" + "".join(f"- {value}\n" for value in SCALARS + STRUCTURES)).encode(),
    "byte order mark": TEXT.encode("utf-8-sig"),
    "UTF-16, as PowerShell saves it": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "Latin-1 in a comment": f"# é\n{HEAD}".encode("latin-1"),
    "tabs after a key": f"{HEAD}v:\t1\t# note\n".encode(),
    "several documents": f"# note\n---\n\n---\n{HEAD}--- # note\n{TEXT}...\n".encode(),
    "two files with marks, joined": f"\ufeff{HEAD}---\n\ufeff{TEXT}".encode(),
    "JSON with a mark": JSON.encode("utf-8-sig"),
    "JSON with tabs": json.dumps(json.loads(JSON), indent="\t").encode(),
    "JSON after JSON": f"{JSON}\n{JSON}".encode(),
    "JSON documents": f"{JSON}\n---\n{JSON}".encode(),
    "flow style": b"{apiVersion: example.com/v1, kind: Thing, metadata: {name: f},}",
    "a list": f'{{"apiVersion": "v1", "kind": "List", "items": [{JSON}, {JSON}]}}'.encode(),
    "a typed list": b'{"apiVersion": "v1", "kind": "NodeList", "items": [{"metadata": {"name": "n"}}]}',
}
BAD_FILES = {
    "infinity": (f"{HEAD}v: .inf", "line 4: .inf"),
    "a template": (HEAD + "v: {{ name }}", "line 4: a key must be text"),
    "a tab to indent": (f"{HEAD}v:\n\tw: 1", "line 5"),
    "an open quote": (f"{HEAD}v: 'a", "end of stream"),
    "an unknown alias": (f"{HEAD}v: *x", r"line 4: \*x"),
    "an alias in itself": (f"{HEAD}v: &x [*x]", r"line 4: \*x"),
    "a control character": (f"{HEAD}\x1a", "control characters"),
    "no kind": ("apiVersion: v1\nmetadata: {name: a}", "document 1: kind is missing"),
    "an array": (f"[{JSON}]", "document 1 must be a mapping"),
    "cut JSON": (JSON[:-8], "line "),
}


def kubectl_reads(path):
    command = [client_programs() / "kubectl", "label", "--local", "-f", path, "-o", "json", "absent-"]
    return subprocess.run(command, capture_output=True, env={"KUBECONFIG": "/dev/null"}, check=False)


def written(tmp_path, content):
    path = tmp_path / "file"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_a_file_gives_the_same_objects_as_in_kubectl(tmp_path, content):
    path = written(tmp_path, content)
    printed = kubectl_reads(path).stdout.decode()
    expected = json.loads("[" + printed.replace("}\n{", "},{") + "]")
    for each in expected:
        each["metadata"].pop("labels", None)
    # As text, since Python takes 1, 1.0 and True for equal.
    assert expected and json.dumps(read_documents(path), sort_keys=True) == json.dumps(
        expected, sort_keys=True
    )


@pytest.mark.parametrize(("content", "cause"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_file_that_kubectl_refuses_is_refused_with_its_cause(tmp_path, content, cause):
    path = written(tmp_path, content)
    assert kubectl_reads(path).returncode == 1
    with pytest.raises(BadManifest, match=cause):
        read_documents(path)


def test_the_job_is_found_among_other_objects_and_its_numbers_are_numbers(tmp_path):
    spec = read_job(written(tmp_path, f"{HEAD}---\n{JOB}")).spec
    assert (spec.workers.count, spec.train.steps, spec.train.optimizer.learning_rate) == (2, 1000, 0.0003)


BOMB = "v0: &v0 [1, 1]\n" + "".join(f"v{n + 1}: &v{n + 1} [*v{n}, *v{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# note\n---\n", "file: the file is empty"),
        (HEAD, "no object of kind TrainingJob, only 'Thing'"),
        (f"{JOB}---\n{JOB}", "2 objects of kind TrainingJob"),
        (JOB.replace("count", "cuont"), "file: spec.workers.cuont: unknown field"),
        (JOB + BOMB, "aliases stand for more than"),
        (JOB + "v: " + "[" * 200, "nested more than 100 deep"),
        ('{"a":' * 5000, "nested"),
    ],
    ids=["empty", "another kind", "two jobs", "a typo", "alias bomb", "deep YAML", "deep JSON"],
)
def test_a_file_without_exactly_one_good_job_is_refused(tmp_path, content, cause):
    with pytest.raises(BadManifest, match=cause):
        read_job(written(tmp_path, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BadManifest, match="absent: No such file"):
        read_job(tmp_path / "absent")


@pytest.mark.parametrize(
    ("right", "typed", "cause"),
    [
        ("count: 2.0", "count:2", "spec.workers has a key 'count:2' with no value"),
        ("count: 2.0", "count 2", "'count 2'"),
        ("count: 2.0", "count: 1,024", "spec.workers has a key '20'"),
        ("learningRate: 3e-4", "learningRate=3e-4", "'learningRate=3e-4'"),
        ("name: a", "name: a, namespace:team", "metadata has a key 'namespace:team'"),
        ("pretrained: some/model", "config: {model_type: llama, hidden_size:8}", "'hidden_size:8'"),
        ("spec:", "spec:\n  env: [{name: HCA, value: mlx5_0,mlx5_1}]", r"spec.env\[0\] has a key 'mlx5_1'"),
        ("spec:", "spec:\n  env: [{name: RATE, value: 3e-4}]", "value: must be text: put it in quotes"),
    ],
)
def test_a_slip_within_braces_is_refused(tmp_path, right, typed, cause):
    with pytest.raises(BadManifest, match=cause):
        read_job(written(tmp_path, JOB.replace(right, typed)))


def test_fields_may_be_left_empty(tmp_path):
    text = JOB.replace("spec:", "spec:\n  image:\n  env: [{name: A, value: , valueFrom: null}]")
    spec = read_job(
        written(tmp_path, text.replace("pretrained: some/model", "config: {a: null, 3d: null}"))
    ).spec
    assert (spec.image, spec.env[0].name, spec.train.model.config) == (None, "A", {"a": None, "3d": None})


def test_the_path_to_a_slip_is_cut_to_its_end():
    said = describe_slips({"k" * 100_000: {"inner": [{"a:1": None}] * 1000}})
    assert (said.count("has a key"), ".inner[4] has" in said, len(said) < 1200) == (5, True, True)
