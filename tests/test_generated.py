import pytest

from tools.generate import ROOT, generated_files

GENERATED = generated_files()


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_generated_file_is_up_to_date(path):
    is_current = path.read_text() == GENERATED[path]  # pytest's diff of a long file takes minutes
    assert is_current, f"{path.relative_to(ROOT)} is out of date: run `make generate`"


@pytest.mark.parametrize("folder", ["helm/drawbar/crds", "helm/drawbar/dashboards"])
def test_the_chart_ships_nothing_that_is_no_longer_generated(folder):
    assert set((ROOT / folder).iterdir()) <= GENERATED.keys()
