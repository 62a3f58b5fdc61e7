-- Gives the entry unless the caller has seen it; otherwise takes the lease, or says who has it.
-- A lease time of 0 only looks.
local generation_key, entry_key, lease_key = KEYS[1], KEYS[2], KEYS[3]
local vary, variant, seen, token, steal, claim, lease_ms, new_generation = unpack(ARGV)

-- A hard purge deletes the generation. A soft one changes its second half.
local generation = heal('GET', generation_key)
if generation and #generation ~= 16 then generation = false end

if generation then
  local stored = heal('HMGET', entry_key, 'vary', 'm' .. variant) or {}
  local stored_vary, meta = stored[1], stored[2]
  if stored_vary and stored_vary ~= vary and vary ~= '*' then return { 1, stored_vary } end
  if meta and meta:sub(1, 8) == generation:sub(1, 8) and meta:sub(17, 24) ~= seen then
    local envelope, stored_at = redis.call('HGET', entry_key, 'e' .. variant), tonumber(meta:sub(25))
    if envelope and stored_at and #meta > 24 then
      local softly_purged = meta:sub(9, 16) == generation:sub(9, 16) and 0 or 1
      return { 2, meta:sub(17, 24), now_ms() - stored_at, softly_purged, envelope }
    end
  end
end

local holder, flag, their_claim = lease_at(lease_key)
if holder and holder ~= token and holder ~= steal then
  local left = redis.call('PTTL', lease_key)
  if left > 0 then
    if flag ~= 'w' then redis.call('SETRANGE', lease_key, 0, 'w') end
    return { 3, holder, left, their_claim }
  end
end

if lease_ms == '0' then return { 5 } end
redis.call('SET', lease_key, (flag or 'h') .. token .. claim, 'PX', lease_ms)
if generation then
  redis.call('PEXPIRE', generation_key, lease_ms, 'GT')
else
  generation = new_generation
  redis.call('SET', generation_key, generation, 'PX', lease_ms)
end
return { 4, generation }
