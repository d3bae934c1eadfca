import pytest

from riffle import RecipeError
from tests.server.catalog.reading import advice


@pytest.mark.parametrize("path", ["t", "."])
@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("metadata/00001-5c9f.metadata.json", "Iceberg"),
        ("metadata/v2.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("delete_delta_0000002_0000002_0000/bucket_00000", "Hive"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_table_whose_log_is_not_read_is_refused_by_name(data, log, name, path):
    data.write(f"t/{log} t/data/a.parquet")
    with pytest.raises(RecipeError, match=rf"/t is .*{name}") as error:
        data.listing(path)
    [keys] = advice(error.value)
    assert data.names(**keys) == {"train": "data/a.parquet"}
    assert name in data.listing(**keys).notes[0]
    assert data.listing(**keys, expect={"rows": 1}).notes == ()


@pytest.mark.parametrize("path", ["t/data", "t/data/day=1", "t/data/*/*.parquet"])
def test_a_part_of_a_table_gets_a_warning(data, path):
    data.write("t/metadata/v1.metadata.json t/data/day=1/a.parquet")
    assert "Iceberg table without its log" in data.listing(path).notes[0]
