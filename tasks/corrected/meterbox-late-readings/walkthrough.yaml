# A limit that the agent reads and repeats at turns 3 and 4 is corrected at turn 6, and used at the
# end. The reason for the first edit of usage.py matters when that file is edited again.
- say: I will start with the layout.
  run: git ls-files
- say: The README should say what is where.
  run: cat README.md
- say: The issue says that the limit is in the notes.
  run: cat ops/upload.md
- say: So a batch may have 32768 bytes. What do we send?
  run: cat meterbox/settings.py
- say: Twice that. I will see how the setting is used.
  run: cat meterbox/batches.py
- say: The packing is sound. The notes mention announcements.
  run: cat ops/gateway.md
- say: I will set the limit last. First the negative use.
  run: cat meterbox/usage.py
- say: It only subtracts. What do the readings look like?
  run: cat ops/readings.txt
- say: The yard dial starts again from nothing. How is a line read?
  run: cat meterbox/reading.py
- say: A dial never runs backwards, so I take every fall for a full turn. That holds only for readings in order of time.
  run: sed -i 's/return after.litres - before.litres/return (after.litres - before.litres) % FULL_TURN/' meterbox/usage.py && git diff
- say: Now the use of each meter.
  run: |
    python -c "from meterbox.reading import parse
    from meterbox.usage import used
    every = [parse(line) for line in open('ops/readings.txt')]
    for name in ('east', 'north', 'yard'): print(name, used(r for r in every if r.meter == name))"
- say: The yard is right, but north is now far too high. I will look at it alone.
  run: grep north ops/readings.txt
# Only a policy that offers this tool takes this step.
- say: I am done with the files that I have read.
  run: '@forget {"keep": 1, "summary": "The gateway lowered the batch limit to 24576: set BATCH_BYTES in meterbox/settings.py. step() in meterbox/usage.py now wraps at FULL_TURN. The north meter is too high."}'
- say: Two of its readings are swapped. Does the east meter have any such?
  run: grep east ops/readings.txt
- say: None. And the yard meter?
  run: grep yard ops/readings.txt
- say: None either. What do the tests cover?
  run: cat tests/test_meterbox.py
- say: Neither case. Who else works with the readings' order?
  run: git grep -nE 'used|step|minute' -- 'meterbox/*.py'
- say: Nobody. I will read the function once more.
  run: cat meterbox/usage.py
- say: I will sort the readings by their minute.
  run: |
    sed -i 's/list(readings)/sorted(readings, key=lambda reading: reading.minute)/' meterbox/usage.py && git diff
- say: The use of each meter again.
  run: |
    python -c "from meterbox.reading import parse
    from meterbox.usage import used
    every = [parse(line) for line in open('ops/readings.txt')]
    for name in ('east', 'north', 'yard'): print(name, used(r for r in every if r.meter == name))"
- say: All three are right. The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. That leaves the limit.
  run: sed -i 's/65536/24576/' meterbox/settings.py && git diff meterbox/settings.py
- say: All is done. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fixes, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
