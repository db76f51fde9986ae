from tests.local.harness import LocalRun, manifest
from tests.train.support import jsonl, train_spec, written


def test_a_broken_row_fails_the_job_with_its_file_and_line_and_no_restart(tmp_path):
    path = written(tmp_path / "rows.jsonl", jsonl([{"text": "fine"}] * 40) + '{"text": "cut\n')
    train = train_spec(data={"files": ["*.jsonl"]}).to_json()
    run = LocalRun(
        tmp_path, manifest(train=train, workers={"ranksPerWorker": 2}, checkpoint={"claimName": "c"})
    )
    try:
        status = run.status(1)
    finally:
        run.close()
    assert (status["phase"], status["attempt"]) == ("Failed", 1)
    assert f"{path}, line 41: not a JSON object" in status["message"]
