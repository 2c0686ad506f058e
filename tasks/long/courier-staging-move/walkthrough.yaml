# The port is seen at turn 3, in the middle of a file, and is not needed until turn 28.
- say: I will start with the layout.
  run: git ls-files
- say: The README should say what is where.
  run: cat README.md
- say: The issue points to the operations notes.
  run: cat ops/staging.md
- say: I have the new address, and will set it last. First the log.
  run: head -n 24 ops/worker.txt
- say: Parcels are set aside after two tries. Is it always two?
  run: tail -n 24 ops/worker.txt
- say: It is. I will follow a parcel through the worker.
  run: cat courier/worker.py
- say: It sets a parcel aside when the client gives up.
  run: cat courier/labels.py
- say: The client passes the attempts on unchanged.
  run: cat courier/retry.py
- say: That range is one short. I will count the calls.
  run: |
    python -c "from unittest.mock import Mock
    from courier import retry
    for n in range(1, 6):
        work = Mock(side_effect=ConnectionError)
        try: retry.with_retries(work, n, 0)
        except retry.GaveUp: print(n, 'attempts made', work.call_count, 'calls')"
- say: Always one too few. Who else relies on this loop?
  run: git grep -nE 'with_retries|attempts' -- '*.py'
- say: Nobody makes up for it, so I can fix the loop itself.
  run: sed -i 's/range(1, attempts)/range(1, attempts + 1)/' courier/retry.py && git diff
- say: I will count again.
  run: |
    python -c "from unittest.mock import Mock
    from courier import retry
    for n in range(1, 6):
        work = Mock(side_effect=ConnectionError)
        try: retry.with_retries(work, n, 0)
        except retry.GaveUp: print(n, 'attempts made', work.call_count, 'calls')"
- say: That is right. Next the weights, starting where they are read.
  run: cat courier/parcel.py
- say: Grams are read exactly, so the fault is in the rates.
  run: cat courier/rates.py
- say: It rounds to the nearest kilogram. I will see which weights suffer.
  run: |
    python -c "from courier.rates import billed_kg
    for g in range(200, 3800, 300): print(g, 'g is billed as', billed_kg(g), 'kg')"
- say: About half of them. How many parcels in the log does that touch?
  run: grep priced ops/worker.txt
- say: Many. What do the tests cover?
  run: cat tests/test_courier.py
- say: Only whole kilograms. Is the weight rounded anywhere else?
  run: git grep -nE 'round|grams' -- 'courier/*.py'
- say: Only here. I will round up.
  run: sed -i 's|max(1, round(grams / 1000))|(grams + 999) // 1000|' courier/rates.py && git diff courier/rates.py
- say: The same weights again.
  run: |
    python -c "from courier.rates import billed_kg
    for g in range(200, 3800, 300): print(g, 'g is billed as', billed_kg(g), 'kg')"
- say: Good. The edges deserve a look too.
  run: |
    python -c "from courier.rates import billed_kg
    for g in (1, 999, 1000, 1001, 31_499, 31_500): print(g, 'g is billed as', billed_kg(g), 'kg')"
- say: They hold. Now the prices in each zone.
  run: |
    python -c "from courier.parcel import Parcel
    from courier.rates import price_cents
    for code in ('20095', '80331', '25980'):
        for g in (800, 1200, 5100): p = Parcel('X', code, g); print(p, p.zone, price_cents(p))"
- say: Those look right. The existing tests must still pass.
  run: python -m unittest discover -s tests -t . -v 2>&1 | grep -v '^Ran '
- say: They do. That leaves the address.
  run: cat courier/settings.py
- say: Is the old port written anywhere else?
  run: git grep -n 9100
- say: Only there. And is the address built anywhere else?
  run: git grep -nE 'label_(url|port|host)' -- '*.py'
- say: No. I will check what is changed so far.
  run: git diff --stat
- say: Now the port from the operations notes.
  run: sed -i 's/9100/48213/' courier/settings.py && git diff courier/settings.py
- say: All three are done. I will save the patch and read it over.
  run: git diff > patch.txt && cat patch.txt
- say: It holds only the fixes, so I submit it.
  run: echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && cat patch.txt
