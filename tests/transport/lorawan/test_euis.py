import pytest

from thinwire.operators.errors import UserError
from thinwire.transport.lorawan.euis import read_euis

ONE, TWO = "70b3d57ed0000001", "0004a30b001c0530"
CLEAN = f"eui,site,node\n{ONE},hall,s1\n{TWO},room 2,s2\n"


def read(folder, text):
    (folder / "euis.csv").write_text(text, newline="")
    return read_euis(folder / "euis.csv", ["s1", "s2"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Our devices, as of May\n\n" + CLEAN.replace(",", ";") + ";;\n\n",
        CLEAN.replace(",", "\t").replace(ONE, "70-B3-D5-7E-D0-00-00-01") + "# spare\n",
        CLEAN.replace(",", ", ").replace(TWO, f"eui-{TWO}") + CLEAN,
        f'Node,Notes,"Dev EUI",SITE\ns1,"by the door, left",0x{ONE.upper()},hall\n'
        "s2,,00 04 A3 0B 00 1C 05 30,room 2",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(text, tmp_path):
    assert read(tmp_path, text) == {ONE: ("hall", "s1"), TWO: ("room 2", "s2")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(TWO, "4.0003E+12"), "line 3: expected an EUI .* format that column as text"),
        (CLEAN.replace(TWO, TWO[3:]), "line 3: expected an EUI"),
        (CLEAN.replace("s2", "S2"), 'line 3: .* Did you mean "s2"'),
        (CLEAN.replace("hall", ""), "line 2: expected a site name"),
        (CLEAN.replace("room 2", "Hall"), "line 3: .* would be two sites"),
        (CLEAN.replace(TWO, ONE), "line 3: .* is already hall/s1"),
        (CLEAN.replace("room 2,s2", "hall,s1"), f"line 3: hall/s1 is already {ONE}"),
        (CLEAN.partition("\n")[2], "expected a header"),
        ("eui,site,node\n", "found none"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
