-- Sends one request under changing ids, and compares every reply with the checked one.
-- Arguments: a file with the request's body, a file with the reply, and the id that is in both.
local requests, sent = {}, 0
local size, head, tail
wrong, example = 0, ""

local function split(path, id)
  local text = io.open(path, "rb"):read("*a")
  local first, last = text:find(id, 1, true)
  return text:sub(1, first - 1), text:sub(last + 1)
end

function init(args)
  local id = args[3]
  local before, after = split(args[1], id)
  for n = 1, 4096 do
    requests[n] = wrk.format("POST", nil, nil, before .. (id + n) .. after)
  end
  head, tail = split(args[2], id)
  size = #head + #id + #tail
end

function request()
  sent = sent % #requests + 1
  return requests[sent]
end

function response(status, _, body)
  if status ~= 200 or #body ~= size or body:sub(1, #head) ~= head or body:sub(-#tail) ~= tail then
    wrong, example = wrong + 1, status .. " " .. body:sub(1, 300)
  end
end

local thread
function setup(only_thread)
  thread = only_thread
end

function done(summary, latency)
  local errors = summary.errors
  local failed = thread:get("wrong") + errors.connect + errors.read + errors.write + errors.timeout
  print("FIGURES", summary.requests, summary.duration, latency:percentile(50),
    latency:percentile(99), failed, thread:get("example"))
end
