import pytest

from tests.chaos import run_chaos


@pytest.mark.slow
def test_a_round_of_every_fault_changes_no_byte(demo, tmp_path):
    result = run_chaos(demo, tmp_path, seconds=0)
    assert len(result["by_kind"]) == 10 and result["batches"] > 150 and result["wrong_batches"] == 0
