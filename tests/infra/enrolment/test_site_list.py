import pytest

from thinwire.infra.enrolment.site_list import read_sites
from thinwire.operators.errors import UserError


@pytest.mark.parametrize(
    "text",
    [
        "007\nliving room\n",
        "\ufeff007\r\nliving room",
        "# the fleet\n\n  007 \n\nliving room\n\n",
        'Site\n"007"\n"living room"\n',
        "subject;\n007;\n;\nliving room;\n",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "sites").write_bytes(text.encode())
    assert read_sites(tmp_path / "sites", "subject") == ["007", "living room"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb,Berlin\n", "line 2: expected one site name, got several columns"),
        (b"Our fleet\nsite\na\n", "line 2: 'site' looks like a header"),
        (b"a\nb\x07\n", "line 2: expected a site name"),
        ("a\nb\n".encode("utf-16"), "UTF-8"),
        (b'"a\nb"\n', "line 1: expected a closing quote"),
        (b"site\n", "found none"),
    ],
)
def test_an_ambiguous_list_is_refused_with_the_cause(tmp_path, data, message):
    (tmp_path / "sites").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_sites(tmp_path / "sites")
