# Relative prices: all input costs the same, cached or not.
per_tokens: 1
uncached: 1
cache_read: 1
output: 5
