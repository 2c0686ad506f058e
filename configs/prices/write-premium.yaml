# Relative prices: a cache read costs a tenth, and all other input is written at a premium.
per_tokens: 1
uncached: 1
cache_read: 0.1
cache_write: 1.25
output: 5
