"""`kernelcache run`: a command, with every framework's kernels kept in our store.

`command.py` is the whole story from top to bottom. `startup/` and the three files that it loads,
`import_hook.py`, `compile_watch.py` and `code_watch.py`, run in the command's Python processes.
"""
