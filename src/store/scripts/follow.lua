-- A node's heartbeat. Gives the fleet's members and the log's records after the node's cursor.
-- If the log is gone, or no longer holds what the node has read, it starts a new epoch.
local log_key, nodes_key, schema_key = KEYS[1], KEYS[2], KEYS[3]
local schema, node, epoch, position, link, new_header, remembered_ms, count = unpack(ARGV)
position = tonumber(position)

local stored_schema = tonumber(heal('HGET', schema_key, 'version')) or 0
if stored_schema ~= tonumber(schema) then return { stored_schema } end

-- A node that left has a negative score. Removing first lets the writes through a full Redis.
local now = now_ms()
local forgotten = digits(now - remembered_ms)
heal('ZREMRANGEBYSCORE', nodes_key, '-' .. forgotten, forgotten)
redis.call('ZADD', nodes_key, digits(now), node)

local function first_from(start)
  return record_of(redis.call('XRANGE', log_key, start, '+', 'COUNT', 1)[1])
end

local head, continues, rewound = log_head(log_key), false, false
if head and head.epoch == epoch then
  local at = head.position == position and head or first_from(digits(position))
  continues = at ~= nil and at.position == position and at.link == link
  rewound = not continues and first_from('-').position <= position
end
if rewound or not head then
  redis.call('DEL', log_key)
  redis.call('XADD', log_key, '1-0', 'h', new_header, 'b', 0, 'w', 0, 'e', '')
  head = log_head(log_key)
end

local records = {}
if not continues or head.position > position then
  local start, size = continues and digits(position + 1) or '-', 0
  for _, entry in ipairs(redis.call('XRANGE', log_key, start, '+', 'COUNT', count)) do
    local record = record_of(entry)
    local fixed = struct.pack('>ddc24', record.position, record.wide_before, record.header)
    records[#records + 1] = fixed .. record.events
    size = size + #record.events
    if size > 1048576 then break end
  end
end
return { stored_schema, now, members_at(nodes_key), continues and 1 or 0, head.position, records }
