-- wrk's requests. Arguments: a pattern, a number of keys, the path that a key is added to, a method.
--   zipf      key k with a weight of 1/k
--   cycle     each key in turn
--   distinct  never the same twice, counting from the number given
local next_request

function init(args)
  local pattern, keys, path = args[1], tonumber(args[2]), args[3]
  local before, after = wrk.format(args[4], path .. '\1'):match('^(.*)\1(.*)$')
  local key = 0
  if pattern == 'zipf' then
    -- A cache would otherwise learn the one sequence that every run starts with.
    math.randomseed(os.time())
    local drawn = {}
    for at = 1, 262144 do drawn[at] = before .. math.floor(keys ^ math.random()) .. after end
    next_request = function()
      key = key % #drawn + 1
      return drawn[key]
    end
  elseif pattern == 'distinct' then
    next_request = function()
      key = key + 1
      return before .. keys .. '-' .. key .. after
    end
  else
    next_request = function()
      key = key % keys + 1
      return before .. key .. after
    end
  end
end

function request()
  return next_request()
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    'RESULT %d %d %d %d %d\n', summary.requests, summary.duration, latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout
  ))
end
