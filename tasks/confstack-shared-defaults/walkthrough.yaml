- say: First the layout and the README.
  run: git ls-files && cat README.md
- say: Who touches the defaults?
  run: git grep -nE 'DEFAULTS|merge'
- say: Only load.
  run: cat confstack/settings.py
- say: It copies the top level. Does merging write below it?
  run: cat confstack/merge.py
- say: It does. The environment's layer might be shared too.
  run: cat confstack/environ.py
- say: That one is new each time. Now the tests.
  run: cat tests/test_load.py
- say: None loads twice. I will.
  run: |
    python -c "from confstack.settings import load
    print(load({'db': {'host': 'db.example.org'}}))
    print(load())"
- say: The copy is shallow. I need deepcopy.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('confstack/settings.py')
    p.write_text(p.read_text().replace('from confstack.environ', 'from copy import deepcopy\n\nfrom confstack.environ'))
    EOF
- say: The defaults are copied whole.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('confstack/settings.py')
    p.write_text(p.read_text().replace('dict(DEFAULTS)', 'deepcopy(DEFAULTS)'))
    EOF
- say: So is each layer, or a later one would write into it.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('confstack/settings.py')
    p.write_text(p.read_text().replace('merge(settings, layer)', 'merge(settings, deepcopy(layer))'))
    EOF
- say: The second load should be clean now.
  run: |
    python -c "from confstack.settings import load
    print(load({'db': {'host': 'db.example.org'}}))
    print(load())"
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
