"""Small random changes to good inputs."""

import json

# fmt: off
FRAGMENTS = (
    b'"', b"\\", b"{", b"}", b"[", b"]", b",", b":", b"\n", b"\r", b"\0", b"\xff", b"\xc2\x85",
    b"\xe2\x80\xa8", b"\xef\xbb\xbf", b"\\ud800", b"\\udc00", b"\\u0000", b"null", b"1e999", b"-",
    b"9" * 5_000, b"[" * 600, b"%", b"%2e%2e", b"%ff", b"/", b"..", b"?", b"&", b"=", b"#", b".",
)
VALUES = (
    None, True, False, 0, -1, 1.5, 2.0, 1e308, 2**64, -(10**30), "", " ", "é\u2028", "\ud800", "\0",
    "x" * 20_000, "7", "{}", '{"zone": "eu"}', "[" * 5_000, "=?base64?", "2025-03-26", "initialize",
    [], {}, [[]], [None], {"": {}}, {"type": "ref/prompt"}, {"action": "accept"},
)
KEYS = ("id", "result", "error", "_meta", "cursor", "task", "requestState", "inputResponses", "uri")
# fmt: on


def mutate_bytes(random, data):
    for _ in range(random.choice((1, 1, 2, 5))):
        start = random.randint(0, len(data))
        end = start + random.choice((0, 0, 1, 4, 40))
        piece = random.choice(
            (b"", random.randbytes(1), data[start:end] * 2, *random.sample(FRAGMENTS, 3))
        )
        data = data[:start] + piece + data[end:]
    return data


def mutate_text(random, text):
    return mutate_bytes(random, text.encode(errors="replace")).decode(errors="replace")


def mutate_value(random, value):
    """A changed copy that is still JSON, and so gets past the parser."""
    if isinstance(value, dict) and value and random.random() < 0.9:
        # Containers are favoured, since most of what a server reads lies deep.
        weights = [5 if isinstance(item, dict | list) else 1 for item in value.values()]
        [key] = random.choices(list(value), weights)
        match random.randrange(10):
            case 0:
                return {name: item for name, item in value.items() if name != key}
            case 1:
                return {**value, random.choice(KEYS): random.choice(VALUES)}
        return {**value, key: mutate_value(random, value[key])}
    if isinstance(value, list) and value and random.random() < 0.7:
        return [mutate_value(random, item) for item in value]
    if isinstance(value, str) and random.random() < 0.5:
        return mutate_text(random, value)
    return json.dumps(value) if random.random() < 0.1 else random.choice(VALUES)
