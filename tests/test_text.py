import pytest

from ragged_compile._text import read_lines

ENDS = ["\n", "\r\n", "\r"]


@pytest.fixture
def read(tmp_path):
    def read(data, encoding=None):
        (tmp_path / "lines.txt").write_bytes(data)
        return read_lines(tmp_path / "lines.txt", encoding)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ENDS)
def test_text_is_read_as_people_save_it(read, encoding, end):
    data = end.join(["café ", "", " \t", "one\u2028text", "東京"]).encode(encoding)
    assert read(data) == ["café", "one\u2028text", "東京"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_guessed_byte_order_is_not_silent(read, encoding):
    with pytest.warns(UserWarning, match=f"read as {encoding}.*--encoding"):
        assert read("café\n東京".encode(encoding)) == ["café", "東京"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_named_encoding_is_obeyed(read, encoding, mark):
    assert read(f"{mark}一二\nжи".encode(encoding), encoding) == ["一二", "жи"]


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize(
    ("encoding", "fault"),
    [
        ("utf-8", b"\xe9"),
        ("utf-8-sig", b"\xe9"),
        ("utf-16-le", b"\xdc\xdc"),
        ("utf-16-be", b"\xdc"),
    ],
)
def test_a_bad_byte_is_named_with_its_line(read, end, encoding, fault):
    mark = "\ufeff" if encoding.startswith("utf-16") else ""
    # In UTF-16, the first letter holds the bytes of both CR and LF.
    data = (mark + end.join(["\u0d0a", "", "three", ""])).encode(encoding) + fault
    with pytest.raises(ValueError, match=f"line 4: byte {fault[0]:#x} is not valid.*--encoding"):
        read(data)


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("жи\nфы".encode("utf-16-le"), None, "NUL.*--encoding"),
        (b"one\rtwo\0", None, "line 2: a NUL.*--encoding"),
        ("one".encode("utf-16-le"), "latin-1", "NUL.*--encoding"),
        (b"one\rtwo\x81", "cp1252", "line 2: byte 0x81 is not valid CP1252"),
        (b"one", "typo", "--encoding takes a text encoding"),
        (b"one", "rot13", "--encoding takes a text encoding"),
        (b"one", "undefined", "cannot read .* as undefined"),
        (b"\xef\xbb\xbf\r\n\r\n", None, "holds no text"),
        (b"", None, "holds no text"),
    ],
)
def test_unreadable_text_says_what_is_wrong(read, data, encoding, message):
    with pytest.raises(ValueError, match=message):
        read(data, encoding)
