"""Arrow columns as files and other libraries give them."""

import pyarrow as pa
import pytest
import torch

from ragged_compile.tensors import CategoricalTensor, StringTensor, VarLenTensor

LISTS = [[1, 2], [], [3], [4, 5, 6]]
WORDS = ["a", None, "", "a string too long to be inlined, é"]
COLUMNS = {
    "list": (VarLenTensor, pa.array(LISTS, pa.list_(pa.int32()))),
    "large list": (VarLenTensor, pa.array(LISTS, pa.large_list(pa.float32()))),
    "list view": (VarLenTensor, pa.array(LISTS, pa.list_view(pa.int64()))),
    "fixed size": (VarLenTensor, pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2))),
    "pairs": (VarLenTensor, pa.array([[[1, 2]], [], [[3, 4]]], pa.list_(pa.list_(pa.int8(), 2)))),
    "empty lists": (VarLenTensor, pa.array([[], []])),
    "string": (StringTensor, pa.array(WORDS)),
    "large string": (StringTensor, pa.array(WORDS, pa.large_string())),
    "string view": (StringTensor, pa.array(WORDS, pa.string_view())),
    "nulls": (StringTensor, pa.nulls(3)),
    "dictionary": (CategoricalTensor, pa.array(WORDS).dictionary_encode()),
    "null entry": (CategoricalTensor, pa.array(WORDS).dictionary_encode(null_encoding="encode")),
}


class Capsule:
    def __init__(self, array):
        self.__arrow_c_array__ = array.__arrow_c_array__


def through_a_memory_map(array, path):
    table = pa.table({"column": array})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write(table)
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()["column"]


def write_everywhere(x):
    """A write to a read-only map would end the process."""
    if isinstance(x, VarLenTensor):
        x.zero_()
        x.offsets().zero_()
    elif isinstance(x, CategoricalTensor):
        x.codes.zero_()


@pytest.mark.parametrize("name", COLUMNS)
def test_read_only_columns_open_and_stay_unchanged(name, tmp_path):
    kind, array = COLUMNS[name]
    expected = array.to_pylist()
    mapped = through_a_memory_map(array, tmp_path / "column.arrow")
    for source in (mapped, mapped.chunk(0), Capsule(array), pa.array(Capsule(array))):
        x = kind.from_arrow(source)
        assert x.tolist() == x.to_arrow().to_pylist() == expected
        write_everywhere(x)
    assert mapped.to_pylist() == array.to_pylist() == expected


@pytest.mark.parametrize("name", COLUMNS)
def test_slices_and_chunks(name):
    kind, array = COLUMNS[name]
    empty = array.slice(1, 0)
    for chunks in ([], [empty], [array[1:]], [empty, array[1:], empty, array[:1], array]):
        column = pa.chunked_array(chunks, array.type)
        assert kind.from_arrow(column).tolist() == column.to_pylist()


def test_mapped_text_is_shared_and_stays_read_only(tmp_path):
    mapped = through_a_memory_map(pa.array(WORDS), tmp_path / "column.arrow").chunk(0)
    text = StringTensor.from_arrow(mapped).to_arrow().buffers()[2]
    assert text.address == mapped.buffers()[2].address and not text.is_mutable


def test_small_dictionaries_whose_union_outgrows_their_indices():
    indices = pa.array([*range(101), None], pa.int8())
    column = pa.chunked_array(
        pa.DictionaryArray.from_arrays(indices, [None, *map(str, range(start, start + 100))])
        for start in (0, 50, 200)
    )
    x = CategoricalTensor.from_arrow(column)
    assert x.tolist() == column.to_pylist() and len(x.vocabulary) == 250
    assert torch.equal(x.codes == -1, x.is_missing())


@pytest.mark.slow
def test_more_text_than_32_bit_offsets_hold():
    x = StringTensor.from_arrow(pa.chunked_array([pa.array(["x" * 2**26, "é"])] * 33))
    assert x.byte_lengths().sum() > 2**31 and x[-1].item() == "é"


def check_columns(lists, words, categories):
    assert VarLenTensor.from_arrow(lists).add_(1).sum(1).tolist() == [5, 0, 4, 18]
    assert VarLenTensor.from_arrow(lists).tolist() == LISTS
    assert StringTensor.from_arrow(words).tolist() == WORDS
    assert CategoricalTensor.from_arrow(categories).tolist() == WORDS


def test_polars():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"lists": LISTS, "words": WORDS})
    frame = frame.with_columns(categories=pl.col("words").cast(pl.Categorical))
    check_columns(*frame)
    check_columns(*frame.to_arrow().columns)
    check_columns(*pl.concat([frame[:1], frame[1:]], rechunk=False))


def test_duckdb():
    connection = pytest.importorskip("duckdb").connect()
    connection.register("source", pa.table({"lists": LISTS, "words": WORDS}))
    connection.sql("create type word as enum (select words from source where words is not null)")
    check_columns(*pa.table(connection.sql("select lists, words, words::word from source")).columns)


def test_hugging_face_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_dict({"lists": LISTS, "words": WORDS}).save_to_disk(tmp_path)
    table = datasets.load_from_disk(tmp_path).data
    check_columns(table["lists"], table["words"], table["words"].dictionary_encode())
