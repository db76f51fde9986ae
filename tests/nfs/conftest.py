import os
import shutil
import uuid

import pytest

from tests.nfs.volume import NODES, Volume, mount


@pytest.fixture(scope="session", params=["3", "4.2"], ids="v{}".format)
def version(request):
    if "DRAWBAR_NFS_GUEST" not in os.environ:
        pytest.skip("`make nfs` runs these, in a machine with NFS")
    for node in NODES:
        mount(request.param, node)
    return request.param


@pytest.fixture
def volume(version):
    made = Volume(version, uuid.uuid4().hex)
    made.server.mkdir()
    for node in NODES:
        assert made.name in [path.name for path in made.on(node).parent.iterdir()]
    yield made
    shutil.rmtree(made.server, ignore_errors=True)  # a claim may still be emptying its trash
