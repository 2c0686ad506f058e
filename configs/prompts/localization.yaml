# The prompt of tasks.kind: localization.
system:
  tool: You find the code that an issue is about. Think briefly, then call the bash tool.
  text: |-
    You find the code that an issue is about. Think briefly, then give one command:

    ```mswea_bash_command
    ls
    ```
instance: |-
  <issue>
  {{task}}
  </issue>

  The repository is in /testbed, the current folder. Find the Python functions, methods and classes
  that must change to resolve the issue. Search with git grep, and read with sed -n or cat. Do not
  edit or run the code. You have {{step_limit}} turns, the one for your answer included.

  Name up to five, the likeliest first, each as path::name. Name a method as Class.method. Name a
  class only if it needs a new method, or a change outside its methods. Leave out tests.
  Answer with one command of exactly this form, which ends your work:

  echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && printf '%s\n' 'pkg/a.py::function' 'pkg/b.py::Class.method'
