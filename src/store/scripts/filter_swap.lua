-- Makes an uploaded filter the guard's own if it is newer, or merges it if it is the same version.
local meta_key, bits_key, upload_key = KEYS[1], KEYS[2], KEYS[3]
local version, bytes, hashes = tonumber(ARGV[1]), tonumber(ARGV[2]), ARGV[3]

if redis.call('STRLEN', upload_key) ~= bytes then return { 0 } end
local meta = heal('HMGET', meta_key, 'version', 'bytes') or {}
local intact = heal('STRLEN', bits_key) == tonumber(meta[2])
local stored = intact and tonumber(meta[1]) or 0

if version > stored then
  redis.call('RENAME', upload_key, bits_key)
  redis.call('PERSIST', bits_key)
  redis.call('HSET', meta_key, 'version', ARGV[1], 'bytes', ARGV[2], 'hashes', hashes)
elseif version == stored then
  redis.call('BITOP', 'OR', bits_key, bits_key, upload_key)
end
redis.call('DEL', upload_key)
return { 1 }
