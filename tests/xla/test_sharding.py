from pathlib import Path

import pytest


@pytest.mark.cpu
@pytest.mark.parametrize(
    "check",
    [
        "a_batch_stays_sharded",
        "other_shardings_give_the_same_results",
        "weights_need_not_be_on_the_mesh",
        "a_model_trains_on_a_sharded_batch",
        "shard_map_sums_the_gradients_of_weights",
        "means_of_losses_are_those_of_the_whole_batch",
        "every_op_is_right_in_pieces",
    ],
)
def test_on_four_devices(check, python):
    root = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.insert(0, {root!r}); from tests.xla import sharded; "
    assert python(f"{code}sharded.{check}(); print('done')", JAX_PLATFORMS="cpu") == "done"
