"""Loading a cost table from Python. The C suite tests what a table does."""

import pytest

import hipkv


def test_a_table_is_read_and_its_refusal_names_the_cause(tmp_path):
    path = tmp_path / "costs.txt"
    path.write_text("hipkv cost table: 1\ndevice: Another GPU\n")
    with pytest.raises(hipkv.ArgumentError, match=r'costs\.txt:2: device is "Another GPU"'):
        hipkv.load_cost_table(path)
    with pytest.raises(hipkv.ArgumentError, match="null character"):
        hipkv.load_cost_table(f"{path}\0")
    hipkv.load_cost_table(None)
    assert hipkv.cost_table_path() is None
