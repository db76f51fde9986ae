from pathlib import Path

import pytest

from drawbar.train.config import check_config, new_config
from drawbar.train.corpus import load_corpus
from drawbar.train.skeleton import build_skeleton
from drawbar_api.manifests import read_job
from drawbar_api.train import Data
from drawbar_operator.pods.template import PodSettings, worker_template

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_a_valid_job_whose_pod_model_and_script_exist(path, tmp_path_factory):
    job = read_job(path)
    worker_template(job, PodSettings())
    train = job.spec.train
    if train and train.model.config:
        corpus = load_corpus(Data(sample=True), train.sequence_length, None, tmp_path_factory.getbasetemp())
        config = new_config(train.model.config, corpus)
        check_config(config, corpus, train.sequence_length)
        build_skeleton(config)
    assert all((ROOT / word).is_file() for word in job.spec.command or () if word.startswith("examples/"))
    assert f"({path.name})" in (ROOT / "examples/README.md").read_text()
