import asyncio
import gc
import logging
import os
import resource
import sys

from drawbar_operator.app import serve
from drawbar_operator.settings import Settings

settings = Settings.from_environment()
logging.basicConfig(level=settings.log_level, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
logging.getLogger("kopf").setLevel(logging.WARNING)
# It warns that signals are not its own, which is intended.
logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)
# Every agent holds a connection.
_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
# At Python's own pace, the collector walks the whole cache several times in one list or placement pass.
gc.freeze()
gc.set_threshold(50_000)
# While kopf's thread is busy, each system call of ours waits this long to go on.
sys.setswitchinterval(0.001)
asyncio.run(serve(settings))
os._exit(0)  # kopf's threads would keep the process alive, and hold nothing that needs closing
