-- Marks a node as gone for good, so that no purge waits for it.
redis.call('ZADD', KEYS[1], 'XX', digits(-now_ms()), ARGV[1])
return {}
