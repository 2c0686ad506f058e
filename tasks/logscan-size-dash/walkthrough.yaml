- say: I will start with the layout and the README.
  run: git ls-files && cat README.md
- say: The sample may have such a line.
  run: cat sample.log
- say: It does. Where are lines counted as malformed?
  run: cat logscan/report.py
- say: Whenever the parser gives up, so on to the parser.
  run: cat logscan/parse.py
- say: The size must be digits. What do the tests expect?
  run: cat tests/test_scan.py
- say: None has a dash. I will reproduce it.
  run: python -m logscan sample.log
- say: One line is lost. First the pattern must allow a dash.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('logscan/parse.py')
    p.write_text(p.read_text().replace('<size>\\d+', '<size>\\d+|-'))
    EOF
- say: Then the dash must become zero.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('logscan/parse.py')
    p.write_text(p.read_text().replace('size = int(match["size"])', 'size = 0 if match["size"] == "-" else int(match["size"])'))
    EOF
- say: The 304 should be counted now.
  run: python -m logscan sample.log
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
