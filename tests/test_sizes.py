import pytest

from autotune import AutotuneError
from autotune.sizes import parse_share, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("8GiB", 2**33),
        ("8 GB", 8 * 10**9),
        ("8g", 8 * 10**9),
        ("0.5TiB", 2**39),
        (" 8gi ", 2**33),
        ("65536", 65536),
        (8e9, 8 * 10**9),
        ("8B", 8),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1GiB", "0", "0GiB", "8 gigs", "1,5GB", "nan", float("inf"), "9" * 20 + "T", True]
)
def test_malformed_sizes_are_refused(text):
    with pytest.raises(AutotuneError, match="8GiB"):
        parse_size(text)


@pytest.mark.parametrize("number", ["8", 80, "0.5"])
def test_a_small_bare_number_asks_after_the_unit(number):
    with pytest.raises(AutotuneError, match=f"did you mean {number}GiB"):
        parse_size(number)


def test_a_share_is_a_percentage_a_fraction_or_a_size():
    assert [parse_share(each, 2000, "x") for each in ("5%", 0.05, "0", "1KiB", "0.5 %")] == [100, 100, 0, 1024, 10]
    for bad in ("5", "100%", "-1%", "much"):
        with pytest.raises(AutotuneError, match="5%"):
            parse_share(bad, 2000, "x")
