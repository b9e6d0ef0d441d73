import pytest

from thinkchat.core import figures


@pytest.mark.parametrize(
    "figure, said",
    [("1", "1 token"), ("~1", "~1 token"), ("0", "0 tokens"), ("1,001", "1,001 tokens")],
)
def test_one_token_is_singular(figure, said):
    assert figures.tokens(figure) == said
