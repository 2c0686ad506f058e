# One scripted ticket of 30 turns under each strategy. A port seen at turn 3 is needed at turn 28.
# The thresholds are small because the ticket is.
extends: demo
tasks: {source: ../tasks/long, ids: []}
prices: write-premium
arms:
  - eager
  - mask-5
  - compact
  - clear:trigger=3000,keep=3
  - truncate:budget=3000
  - trim:head=200,tail=200
  - offload:over=600,preview=200
  - summary:trigger=3000,length=150
  - reset:trigger=3000,length=150
  - thrifty:keep=5
