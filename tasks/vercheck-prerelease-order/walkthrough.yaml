- say: I will look around first.
  run: git ls-files && cat README.md
- say: Who compares versions?
  run: git grep -n sort_key
- say: Everything goes through one key. First its caller.
  run: cat vercheck/pick.py
- say: That only takes the maximum. Now the key.
  run: cat vercheck/version.py
- say: Identifiers stay strings. Does anything depend on the key's shape?
  run: cat vercheck/requirement.py
- say: No, it only compares keys. Now the tests.
  run: cat tests/test_order.py
- say: None has two digits. I will sort a few.
  run: |
    python -c "from vercheck.pick import updates
    print(updates('0.9.0', ['1.0.0-rc.' + p for p in ('10', '9', 'x', '2')]))"
- say: Numbers must sort as numbers, and before words.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('vercheck/version.py')
    p.write_text(p.read_text().replace('    return (release, 0, prerelease.split("."))', '    parts = [(0, int(p)) if p.isdigit() else (1, p) for p in prerelease.split(".")]\n    return (release, 0, parts)'))
    EOF
- say: The order should be 2, 9, 10, x.
  run: |
    python -c "from vercheck.pick import updates
    print(updates('0.9.0', ['1.0.0-rc.' + p for p in ('10', '9', 'x', '2')]))"
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
