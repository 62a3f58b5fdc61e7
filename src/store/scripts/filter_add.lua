-- Sets bits in a guard's filter, if it is still the version that the caller has.
local meta_key, bits_key = KEYS[1], KEYS[2]
if heal('HGET', meta_key, 'version') ~= ARGV[1] or not heal('GETBIT', bits_key, 0) then return { 0 } end
if redis.call('EXISTS', bits_key) == 0 then return { 0 } end

for at = 2, #ARGV do redis.call('SETBIT', bits_key, ARGV[at], 1) end
return { 1 }
