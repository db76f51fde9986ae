import pytest

from drawbar_operator.lifecycle import Timings
from drawbar_operator.placement import DEFAULT_LEVELS
from drawbar_operator.settings import Settings


def read(monkeypatch, text):
    monkeypatch.setenv("DRAWBAR_SETTINGS", text)
    return Settings.from_environment()


def test_by_default_it_serves_every_namespace_with_the_lifecycles_timings(monkeypatch):
    settings = read(monkeypatch, "{}")

    assert settings.serves("any")
    assert (settings.timings(), settings.level_keys()) == (Timings(), DEFAULT_LEVELS)


def test_the_charts_values_replace_only_what_they_name(monkeypatch):
    settings = read(monkeypatch, '{"namespaces": ["a"], "levels": {"rack": ["mine"]}, "growAfter": "5s"}')

    assert (settings.serves("a"), settings.serves("b")) == (True, False)
    assert settings.timings() == Timings(grow_after=5)
    assert settings.level_keys() == {**DEFAULT_LEVELS, "rack": ("mine",)}


@pytest.mark.parametrize(
    "field, value", [("growAftr", '"5s"'), ("growAfter", '"5"'), ("levels", '{"row": []}')]
)
def test_a_bad_setting_is_refused_by_name(monkeypatch, field, value):
    with pytest.raises(ValueError, match=field):
        read(monkeypatch, f'{{"{field}": {value}}}')
