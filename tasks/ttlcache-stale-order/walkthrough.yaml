- say: First, what is here and what does it promise?
  run: git ls-files && cat README.md
- say: Writing should count as use. Where is the order kept?
  run: git grep -nE 'entries|move_to_end' -- '*.py'
- say: All in one file.
  run: cat ttlcache/cache.py
- say: Only get moves a key. Does the decorator rely on that?
  run: cat ttlcache/memo.py
- say: No, it writes only on a miss. Now the tests.
  run: cat tests/test_cache.py
- say: They use a clock of their own.
  run: cat ttlcache/clock.py
- say: Time plays no part. I will print the order after each write.
  run: |
    python -c "from ttlcache.cache import Cache
    c = Cache(2)
    for k in 'abac': c.put(k, 1); print(k, list(c.entries))"
- say: Assigning to an old key leaves it in place. It must move to the end.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('ttlcache/cache.py')
    p.write_text(p.read_text().replace('        while len(', '        self.entries.move_to_end(key)\n        while len('))
    EOF
- say: Now b should be the one to go.
  run: |
    python -c "from ttlcache.cache import Cache
    c = Cache(2)
    for k in 'abac': c.put(k, 1); print(k, list(c.entries))"
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
