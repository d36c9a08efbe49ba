import pytest

from merganser.core.request import Request

FIELDS = {
    "Accept": "accept",
    "Authorization": "authorization",
    "Host": "host",
    "Last-Event-ID": "last_event_id",
    "Mcp-Method": "mcp_method",
    "Mcp-Name": "mcp_name",
    "MCP-Protocol-Version": "version",
    "Mcp-Session-Id": "session_id",
    "Origin": "origin",
}


@pytest.mark.parametrize(("name", "field"), FIELDS.items())
def test_a_header_is_read_in_any_case_and_repeats_are_joined(name, field):
    near_misses = [(name[:-1], "no"), (name + "x", "no"), (name + "\0", "no"), ("", "no")]
    request = Request([(name.lower().encode(), b" \xe9\t"), *near_misses, (name.upper(), "b")])
    assert {f: getattr(request, f) for f in FIELDS.values()} == {
        **dict.fromkeys(FIELDS.values()),
        field: "é, b",
    }
    assert request.get_header(name) == request.headers[name] == "é, b"


@pytest.mark.parametrize(
    ("sent", "length"), [(b"0", 0), (b"4096", 4096), (b"-1", -1), (b"1e3", -1), (b"9" * 99, 2**58)]
)
def test_content_length_never_overflows(sent, length):
    assert Request([(b"content-length", sent)]).content_length == length


def test_a_request_without_http():
    request = Request()
    assert (request.over_http, request.content_length, dict(request.headers)) == (False, -1, {})
    assert request.get_header("host", "none") == "none"


@pytest.mark.parametrize("name", [None, 7])
def test_a_wrong_name_raises_rather_than_crashes(name):
    with pytest.raises(TypeError):
        Request([(name, "value")])
