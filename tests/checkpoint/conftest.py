import sys

import pytest

from tests.checkpoint import kvikio_library
from tests.ranks import preload

preload("drawbar.checkpoint.standalone", "tests.checkpoint.states")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The same test on both, so that what a GPU will run is known to be a sound test."""
    return request.param


@pytest.fixture(scope="session")
def kvikio():
    """The arguments for `kvikio_library.activate`."""
    if sys.platform != "linux":
        pytest.skip("kvikio runs only on Linux")
    return kvikio_library.fetch()
