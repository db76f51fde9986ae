import sys

import pytest

from tests.checkpoint import kvikio_library
from tests.ranks import preload

preload("drawbar.checkpoint.standalone", "tests.checkpoint.states")


@pytest.fixture(scope="session")
def kvikio():
    """The arguments for `kvikio_library.activate`."""
    if sys.platform != "linux":
        pytest.skip("kvikio runs only on Linux")
    return kvikio_library.fetch()
