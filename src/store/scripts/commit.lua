-- Stores an entry, releases the lease and wakes its waiters. A late holder changes nothing.
local generation_key, entry_key, lease_key = KEYS[1], KEYS[2], KEYS[3]
local token, channel, wake, generation, vary, variant, keep_ms, held_ms, max_variants, size, envelope =
  unpack(ARGV)

local holder, flag = lease_at(lease_key)
if holder ~= token then return {} end

local function store()
  local stored_vary = heal('HGET', entry_key, 'vary')
  if stored_vary and stored_vary ~= vary then redis.call('DEL', entry_key) end
  local meta = generation .. token .. size .. digits(now_ms() - held_ms)
  redis.call('HSET', entry_key, 'vary', vary, 'm' .. variant, meta, 'e' .. variant, envelope)
  if vary == '' or redis.call('PTTL', entry_key) < tonumber(keep_ms) then
    redis.call('PEXPIRE', entry_key, keep_ms)
  end
  redis.call('PEXPIRE', generation_key, keep_ms, 'GT')
  if vary ~= '' and redis.call('HLEN', entry_key) > 2 * max_variants + 1 then
    for _, field in ipairs(redis.call('HRANDFIELD', entry_key, 4)) do
      local other = field:sub(2)
      if field ~= 'vary' and other ~= variant then
        return redis.call('HDEL', entry_key, 'm' .. other, 'e' .. other)
      end
    end
  end
end

-- A full Redis refuses the entry, but the lease must still go.
local current = heal('GET', generation_key)
if current and current:sub(1, 8) == generation:sub(1, 8) then pcall(store) end
redis.call('DEL', lease_key)
if flag == 'w' then redis.call('PUBLISH', channel, wake) end
return {}
