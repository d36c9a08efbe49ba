"""Time one call with no transport, and print the microseconds and the last reply."""

import importlib
import json
import sys
import time

import msgspec

module, entry, body, headers, seconds = sys.argv[1:]
server = importlib.import_module(module)
headers = json.loads(headers)
if entry == "handle_bytes":
    handle, message = server.handle_bytes, body.encode()
else:
    handle, message = server.mcp.handle_message, json.loads(body)

for duration in (0.1, float(seconds)):  # The first pass warms up.
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < duration:
        for _ in range(1000):
            reply = handle(message, http_headers=headers)
        calls += 1000
print(elapsed / calls * 1e6)
print((reply if isinstance(reply, bytes) else msgspec.json.encode(reply)).decode())
