-- Spends one unit of a quota if fewer than `limit` are used. The caller also puts back what it
-- remembers, in case Redis has lost it, and adds what it spent while cut off.
local limit, remembered, unreported, keep_ms = ARGV[1], ARGV[2], ARGV[3], ARGV[4]

local stored = tonumber(heal('GET', KEYS[1])) or 0
local used = math.max(stored, tonumber(remembered)) + unreported
local granted = used < tonumber(limit) and 1 or 0
used = used + granted
if used ~= stored then redis.call('SET', KEYS[1], digits(used), 'PX', keep_ms) end
return { granted, used }
