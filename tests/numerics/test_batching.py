import numpy as np
import pytest

from ddre_cli.numerics.batching import map_in_batches, round_up_length, split_into_blocks, sum_over_blocks


@pytest.mark.parametrize("row_count", [0, 3, 4, 9])
def test_map_in_batches_uses_one_shape_and_keeps_every_row(row_count):
    def add_rows(x, y):
        assert x.shape == y.shape == (4,)
        return {"sum": x + y}

    x = np.arange(row_count)
    np.testing.assert_array_equal(map_in_batches(add_rows, 4, x, 2 * x)["sum"], 3 * x)


def test_rounded_length_adds_at_most_an_eighth():
    assert all(count <= round_up_length(count) <= count * 9 / 8 for count in range(512, 100_000, 97))


@pytest.mark.parametrize("row_count", [10, 1100, 5000, 20_000])
def test_sum_over_blocks_equals_sum_over_rows(rng, row_count):
    columns = rng.normal(size=(3, round_up_length(row_count))).astype(np.float32)
    blocks = split_into_blocks(columns)
    np.testing.assert_array_equal(np.hstack(blocks), columns)
    np.testing.assert_allclose(sum_over_blocks(lambda block: block @ block.T, blocks), columns @ columns.T, atol=0.05)
