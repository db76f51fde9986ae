"""Tables of cases, each keyed by the sentence that it shows."""

import pytest


def table(names, cases):
    return pytest.mark.parametrize(names, list(cases.values()), ids=list(cases))
