# Relative prices: a cache read costs a tenth, and writing to the cache nothing extra.
per_tokens: 1
uncached: 1
cache_read: 0.1
output: 5
