# Relative prices: a cache read costs a tenth, and a write that lasts an hour costs double.
per_tokens: 1
uncached: 1
cache_read: 0.1
cache_write: 2
output: 5
