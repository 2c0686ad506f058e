# The 42 deletions of "The Hidden Costs of Forgetting" (arXiv 2610.35496), live on one 24 GB card.
# On recorded turns: rig predict PATH --study forgetting --prices cached
extends: gpu-24gb
prices: cached
arms:
  - eager
  - forget:scope=reasoning/output/both,unit=tokens,amount=25/50/75,delay=0/2
  - forget:scope=reasoning/output/both,unit=turns,amount=25/50/75/100,delay=0/2
