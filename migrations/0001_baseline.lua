-- Records the format of each kind of data that outlives a release.
redis.call('HSET', KEYS[1], 'purges', 1, 'pins', 1, 'guards', 1)
