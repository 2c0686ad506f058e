- say: I will start with the layout and the README.
  run: git ls-files && cat README.md
- say: Next, where shares and balances are used.
  run: git grep -nE 'shares|balances' -- '*.py'
- say: The ledger builds the balances.
  run: cat billsplit/ledger.py
- say: It credits the whole amount, so the shares must be short.
  run: cat billsplit/money.py
- say: That rounds down. Settling could lose cents too.
  run: cat billsplit/settle.py
- say: Settling is exact. What do the tests cover?
  run: cat tests/test_split.py
- say: Only even amounts. I will reproduce it on others.
  run: |
    python -c "from billsplit.money import shares
    for c in range(998, 1005): print(c, shares(c, 3), sum(shares(c, 3)))"
- say: The remainder is dropped. I will hand it out, a cent each.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('billsplit/money.py')
    p.write_text(p.read_text().replace('return [cents // people] * people', 'each, spare = divmod(cents, people)\n    return [each + (i < spare) for i in range(people)]'))
    EOF
- say: The sums should match now.
  run: |
    python -c "from billsplit.money import shares
    for c in range(998, 1005): print(c, shares(c, 3), sum(shares(c, 3)))"
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
