from contextlib import closing

from tests.local.harness import LocalRun, manifest
from tests.train.support import PROSE, chat, jsonl, train_spec, written


def run_on_two_ranks(folder, train, exit_code):
    job = manifest(train=train, workers={"ranksPerWorker": 2}, checkpoint={"claimName": "c"})
    with closing(LocalRun(folder, job)) as run:
        return run.status(exit_code)


def test_a_broken_row_fails_the_job_with_its_file_and_line_and_no_restart(tmp_path):
    path = written(tmp_path / "rows.jsonl", jsonl([{"text": "fine"}] * 40) + '{"text": "cut\n')
    train = train_spec(data={"files": ["*.jsonl"]}).to_json()
    status = run_on_two_ranks(tmp_path, train, exit_code=1)
    assert (status["phase"], status["attempt"]) == ("Failed", 1)
    assert f"{path}, line 41: not a JSON object" in status["message"]


def test_a_job_trains_on_enough_data_for_its_rank_to_fork(tmp_path):
    written(tmp_path / "chat.jsonl", jsonl(chat(f"{n}", PROSE[n : n + 4000]) for n in range(400)))
    train = train_spec(data={"files": ["chat.jsonl"], "format": "Chat"}, sequenceLength=32).to_json()
    status = run_on_two_ranks(tmp_path, train, exit_code=0)
    assert (status["phase"], status["attempt"]) == ("Succeeded", 1)
