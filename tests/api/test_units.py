import pytest
from kubernetes import utils

from drawbar_api.units import format_duration, format_time, parse_duration, parse_quantity, parse_time


@pytest.mark.parametrize("text", ["0s", "45s", "15m", "1h30m", "100h1s"])
def test_a_duration_is_read_as_kubernetes_reads_it_and_written_back(text):
    assert parse_duration(text) == utils.parse_duration(text).total_seconds()
    assert format_duration(parse_duration(text)) == text


def test_fractions_of_a_second_are_read_and_rounded_for_people():
    assert [parse_duration(text) for text in ("500ms", "1.5m", "1m500ms")] == [0.5, 90, 60.5]
    assert [format_duration(seconds) for seconds in (0.4, 59.6)] == ["0s", "1m"]


@pytest.mark.parametrize("text", ["", "15", "1d", "-1s", "1 s", "1S", "1s\n", ".5s", "١s", "9" * 10 + "h"])
def test_anything_else_is_no_duration(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    "quantity", [2, 0.5, "500m", "100n", "1k", "40Gi", "1.5Ti", "1E", "1Ei", "1e3", ".5", "+1"]
)
def test_a_quantity_is_read_as_kubernetes_reads_it(quantity):
    assert parse_quantity(quantity) == utils.parse_quantity(quantity)


@pytest.mark.parametrize("quantity", ["", "8GB", "1gi", "1 Gi", "-1", -1, "1e999", True, None, float("nan")])
def test_anything_else_is_no_quantity(quantity):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(quantity)


def test_times_are_in_utc_to_the_second():
    assert format_time(86_400.9) == "1970-01-02T00:00:00Z"
    assert parse_time("1970-01-02T00:00:00Z") == parse_time("1970-01-02T02:00:00+02:00") == 86_400
