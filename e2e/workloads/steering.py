"""How tests steer a workload: through files in the job's control folder.

A workload dawdles, more so towards the end, until `hurry` appears: a test never races it to the last step.
`kill-R` and `hang-R` strike rank R once, and `slow-R` and `pause-R` for as long as they are there.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

CONTROL = Path(os.environ["CONTROL"])
STEPS = int(os.environ.get("STEPS", 400))
PACE = float(os.environ.get("PACE", 0.1))
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["DRAWBAR_ATTEMPT"])


def struck(fault):
    try:
        (CONTROL / f"{fault}-{RANK}").rename(CONTROL / f"was-{fault}-{RANK}")
    except FileNotFoundError:
        return False
    (CONTROL / "struck-at").write_text(str(time.time()))
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for_a_batch_that_never_comes():
    time.sleep(3600)


def before_step(step):
    if struck("kill"):
        die()
    if struck("hang"):
        wait_for_a_batch_that_never_comes()
    while (CONTROL / f"pause-{RANK}").exists():
        (CONTROL / f"paused-{RANK}").touch()
        time.sleep(0.05)
    if not (CONTROL / "hurry").exists():
        time.sleep(PACE * STEPS / (STEPS - step) * (4 if (CONTROL / f"slow-{RANK}").exists() else 1))


def after_step(step):
    with (CONTROL / f"steps-{RANK}-{ATTEMPT}.jsonl").open("a") as log:
        log.write(json.dumps({"attempt": ATTEMPT, "step": step + 1, "time": time.time()}) + "\n")


def publish(model):
    if RANK == 0:
        weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
        (CONTROL / "weights").write_text(hashlib.sha256(weights).hexdigest())
