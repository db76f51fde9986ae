from contextlib import closing

from tests.local.harness import LocalRun, manifest
from tests.train.support import PROSE, chat, jsonl, save_tokenizer, train_spec, written


def run_on_two_ranks(folder, train, exit_code, **spec):
    job = manifest(train=train, workers={"ranksPerWorker": 2}, checkpoint={"claimName": "c"}, **spec)
    with closing(LocalRun(folder, job)) as run:
        return run.status(exit_code)


def test_a_broken_row_fails_the_job_with_its_file_and_line_and_no_restart(tmp_path):
    path = written(tmp_path / "rows.jsonl", jsonl([{"text": "fine"}] * 40) + '{"text": "cut\n')
    train = train_spec(data={"files": ["*.jsonl"]}).to_json()
    status = run_on_two_ranks(tmp_path, train, exit_code=1)
    assert (status["phase"], status["attempt"]) == ("Failed", 1)
    assert f"{path}, line 41: not a JSON object" in status["message"]


def test_a_rank_that_hangs_before_its_run_is_ended_and_named(tmp_path):
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template=endless)
    written(tmp_path / "chat.jsonl", jsonl([chat("Hi", "Hello")]))
    train = train_spec(data={"files": ["chat.jsonl"], "format": "Chat", "tokenizer": str(tokenizer)})
    recovery = {"startTimeout": "10s", "maxConsecutiveFailures": 0}
    status = run_on_two_ranks(tmp_path, train.to_json(), exit_code=1, recovery=recovery)
    cause = status["lastInterruption"]
    assert (status["phase"], cause["reason"]) == ("Failed", "StartTimeout")
    assert "first step for 10s: it is in " in cause["message"]
    assert "cache.py" not in cause["message"], "that rank only waits for the other"


def test_a_job_trains_on_enough_data_for_its_rank_to_fork(tmp_path):
    written(tmp_path / "chat.jsonl", jsonl(chat(f"{n}", PROSE[n : n + 4000]) for n in range(400)))
    train = train_spec(data={"files": ["chat.jsonl"], "format": "Chat"}, sequenceLength=32).to_json()
    status = run_on_two_ranks(tmp_path, train, exit_code=0)
    assert (status["phase"], status["attempt"]) == ("Succeeded", 1)


def test_the_trainer_runs_no_python_file_of_the_current_folder(tmp_path):
    for name in ("profile", "transformers"):
        written(tmp_path / f"{name}.py", "open('ran', 'w')")
    status = run_on_two_ranks(tmp_path, train_spec().to_json(), exit_code=0)
    assert (status["attempt"], (tmp_path / "ran").exists()) == (1, False)


def test_a_preloaded_module_may_be_in_the_current_folder_whose_files_hide_no_other(tmp_path):
    written(tmp_path / "profile.py", "open('ran', 'w')")
    written(tmp_path / "later.py", "open('imported', 'w')")
    hook = "import cProfile, os; os.register_at_fork(after_in_child=lambda: __import__('later'))"
    written(tmp_path / "mine.py", hook)
    run_on_two_ranks(tmp_path, train_spec().to_json(), exit_code=0, recovery={"preload": ["mine"]})
    assert [(tmp_path / name).exists() for name in ("ran", "imported")] == [False, True]
