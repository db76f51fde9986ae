import sys

import pytest

from drawbar.agent.command import parse_python
from drawbar.agent.early_settings import first_early_setting, set_before_torch


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('import os\nos.environ["TMPDIR"] = "a"\nimport torch', "TMPDIR"),
        ('\ufeffif a:\r\n  environ.setdefault("TORCH_LOGS", "x")\r\nimport transformers', "TORCH_LOGS"),
        ('os.environ.update(\n  A="1", MKL_NUM_THREADS="2")\nfrom torch import nn', "MKL_NUM_THREADS"),
        ('import os, torch.nn\nos.environ["TORCH_LOGS"] = "x"', None),
        ('"""OMP_NUM_THREADS=1 python a.py"""\nprint(os.environ["TORCH_LOGS"])', None),
        ('os.environ["TORCH_NCCL_BLOCKING_WAIT"] = os.environ["CUDA_VISIBLE_DEVICES"] = "1"', None),
    ],
)
def test_only_a_setting_that_would_come_too_late_is_found(source, expected):
    assert first_early_setting(source.encode()) == expected


SCRIPT = """\
import os, pathlib, sys
os.environ["{name}"] = "recompiles"
warm = "torch" in sys.modules
from torch._logging._internal import log_state as state
pathlib.Path("result").write_text(f"{{warm}} {{bool(state.artifact_names)}}")
"""


@pytest.mark.parametrize(("name", "expected"), [("TORCH_LOGS", "False True"), ("OTHER", "True False")])
def test_such_a_script_gets_a_new_interpreter_in_which_its_setting_holds(worker, name, expected):
    assert worker.run([sys.executable, "-c", SCRIPT.format(name=name)], preload=("torch",)).failure is None
    assert (worker.folder / "result").read_text() == expected


@pytest.mark.parametrize(
    ("file", "words"),
    [("main.py", ["sub/main.py"]), ("main.py", ["-m", "sub.main"]), ("__main__.py", ["-m", "sub"])],
)
def test_the_script_is_found_however_it_is_named(tmp_path, monkeypatch, file, words):
    monkeypatch.chdir(tmp_path)
    command = parse_python([sys.executable, *words])
    assert set_before_torch(command) is None
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / file).write_text(SCRIPT.format(name="TORCH_LOGS"))
    assert set_before_torch(command) == "TORCH_LOGS"
