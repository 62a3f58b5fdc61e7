-- Gives the entry unless the caller has seen it; otherwise takes the lease, or says who has it.
-- A lease time of 0 only looks.
local generation_key, entry_key, lease_key = KEYS[1], KEYS[2], KEYS[3]
local vary, variant, seen, token, steal, claim, lease_ms, new_generation, max_size = unpack(ARGV)

-- A hard purge deletes the generation. A soft one changes its second half.
local generation = heal('GET', generation_key)
if generation and #generation ~= 16 then generation = false end

if generation then
  local stored = heal('HMGET', entry_key, 'vary', 'm' .. variant) or {}
  local stored_vary, meta = stored[1], stored[2]
  if stored_vary and stored_vary ~= vary and vary ~= '*' then return { 1, stored_vary } end
  if meta and meta:sub(1, 8) == generation:sub(1, 8) and meta:sub(17, 24) ~= seen then
    -- An entry's meta is its generation (16 bytes), id (8), body's size (4) and time of arrival.
    local stored_at = tonumber(meta:sub(29))
    local size = stored_at and struct.unpack('>I4', meta, 25)
    if size and size > tonumber(max_size) then return { 6, meta:sub(17, 24), size } end
    local envelope = stored_at and redis.call('HGET', entry_key, 'e' .. variant)
    if envelope then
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
