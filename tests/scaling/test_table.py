import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyheads.configs import UserError
from manyheads.scaling.table import read_table
from manyheads.scaling.units import parse_number, short


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **columns):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "t.csv", columns)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "parameters,tokens,loss\n125000,2e9,3.125\n1500000,4e9,2.5\n",
        "\ufeffN,D,Val Loss\r\n125k,2B,3.125\r\n\r\n1.5M,4B,2.5",
        "My runs;;\n;;\nModel Size;Training FLOP;Loss\n"
        "125.000;1,5E+15;3,125\n1.500.000;3,6E+16;2,5\n;;\nTotal;3,75E+16;5,625\n",
        'name, params, tokens, loss\n"a, b", "125,000", 2e9, 3.125\nc, "1,500,000", 4e9, 2.500\nd, 1e7, 4e9, nan\n',
        "n\ttokens\tloss\n125 000\t2e9\t3.125\nn\ttokens\tloss\n# later\n1 500 000\t4e9\t2.5\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_tables_are_read_as_people_save_them(read, text, encoding):
    runs = read(text, encoding)
    assert runs.parameters.tolist() == [125_000, 1_500_000] and runs.loss.tolist() == [3.125, 2.5]
    assert runs.tokens.tolist() == pytest.approx([2e9, 4e9])


def test_options_name_other_columns(read):
    runs = read("width,loss,seen,held out\n10,1,20,3\n", parameters="width", tokens="seen", loss="held out")
    assert (runs.parameters[0], runs.flops[0], runs.loss[0]) == (10, 1200, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column for parameters"),
        ("parameters,steps,loss\n1,2,3\n", "no column for tokens or flops; name it with --tokens-column.*'steps'"),
        ("parameters,tokens,loss,loss\n1,2,3,4\n", "two columns named 'loss'"),
        ("parameters,tokens,loss\n1,2,3\n1,2,3,5\n", "line 3 has 4 fields"),
        ("parameters,tokens,loss\n1,2,3\n1,-2,3\n", "column 'tokens', line 3: '-2' is not a positive number"),
        ("parameters,tokens,loss\nbig,2,3\n", "line 2: 'big'"),
        ("PK\0\0", "not a text file"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@given(st.integers(1, 10**18))
def test_a_number_reads_the_same_however_it_is_written(number):
    for text in str(number), f"{number:,}", f"{number:_}", f"{number:.17e}":
        assert parse_number(text) == float(number)
    assert parse_number(f"{number:,}".replace(",", "."), ",") == float(number)
    assert parse_number(short(number)) == pytest.approx(number, rel=0.006)
