- say: What does the project say a slot is?
  run: git ls-files && cat README.md
- say: Half-open. Where are conflicts raised?
  run: git grep -nE 'Conflict|overlaps'
- say: In the room.
  run: cat roombook/room.py
- say: It trusts overlaps.
  run: cat roombook/slot.py
- say: That counts touching as overlap. The search uses it as well.
  run: cat roombook/search.py
- say: A stricter test does the search no harm. Now the tests.
  run: cat tests/test_room.py
- say: None touches. I will try both edges.
  run: |
    python -c "from roombook.slot import Slot
    for s in ('08:00-09:00', '09:30-10:30', '10:00-11:00'): print(s, Slot.parse(s).overlaps(Slot(540, 600)))"
- say: Slots exclude their end, so both comparisons must be strict.
  run: |
    python - <<'EOF'
    from pathlib import Path
    p = Path('roombook/slot.py')
    p.write_text(p.read_text().replace('self.start <= other.end and other.start <= self.end', 'self.start < other.end and other.start < self.end'))
    EOF
- say: Only the middle one should overlap now.
  run: |
    python -c "from roombook.slot import Slot
    for s in ('08:00-09:00', '09:30-10:30', '10:00-11:00'): print(s, Slot.parse(s).overlaps(Slot(540, 600)))"
- say: The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fix, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
