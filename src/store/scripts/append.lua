-- Adds a record to the log, unless the log is not the one that the caller has been following.
-- A record takes one position for each of its events, so the log's size is bounded in events.
local log_key, nodes_key = KEYS[1], KEYS[2]
local header, known_position, events, count, is_wide, kept, channel, nudge = unpack(ARGV)

local head = log_head(log_key)
if not head or head.epoch ~= header:sub(1, 8) or head.position < tonumber(known_position) then
  return {}
end

-- A removal, even of nothing, lets the writes after it through a full Redis.
heal('ZREM', nodes_key, '')
local position = head.position + count
redis.call(
  'XADD', log_key, 'MINID', '~', digits(math.max(0, head.position - kept)), digits(position) .. '-0',
  'h', header, 'b', digits(head.wide), 'w', digits(is_wide == '1' and position or head.wide),
  'e', events
)
-- Nodes hear nothing until the whole batch has run, so one nudge serves all its records.
if not batch.members then
  redis.call('PUBLISH', channel, nudge)
  batch.members = members_at(nodes_key)
end
return { now_ms(), batch.members }
