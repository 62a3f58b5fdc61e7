-- Purges every entry of one URL. Given a new second half, it only ends their freshness.
local generation = heal('GET', KEYS[1])
if not generation then return {} end

local left = redis.call('PTTL', KEYS[1])
-- Deleting first also lets the write through when Redis is full.
redis.call('DEL', KEYS[1])
if ARGV[1] ~= '' and left > 0 then
  redis.call('SET', KEYS[1], generation:sub(1, 8) .. ARGV[1], 'PX', left)
end
return {}
