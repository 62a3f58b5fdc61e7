-- Follows the prelude and a script's `run`, and runs each call of a batch. A call's arguments come
-- as one MessagePack stream, and every call has the same number of keys. One call's error is its own.
local calls = #ARGV - 1
local keys_each = #KEYS / calls
local replies = { tonumber(ARGV[1]) }
for call = 1, calls do
  local keys = { unpack(KEYS, (call - 1) * keys_each + 1, call * keys_each) }
  local worked, reply = pcall(run, keys, { cmsgpack.unpack(ARGV[call + 1]) })
  if not worked then reply = 'error: ' .. tostring(type(reply) == 'table' and reply.err or reply) end
  replies[call + 1] = reply
end
return replies
