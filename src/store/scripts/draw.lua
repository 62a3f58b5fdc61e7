-- Draws tokens from a fleet-wide rate. The key holds the microsecond up to which it is spent.
local interval, burst, wanted = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])

local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local spent = math.max(tonumber(heal('GET', KEYS[1])) or 0, now)
local granted = math.max(0, math.min(wanted, math.floor(burst - (spent - now) / interval)))
if granted > 0 then
  spent = spent + granted * interval
  redis.call('SET', KEYS[1], digits(spent), 'PX', digits((spent - now) / 1000 + 1000))
end
return { granted, math.max(0, math.ceil((spent - now - (burst - 1) * interval) / 1000)) }
