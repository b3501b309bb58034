"""`kernelcache run`: a command, with every framework's kernels kept in our store.

`command.py` is the whole story from top to bottom. In run's own process, it uses these:

    supervisor, until, helpers       starting the command, and the forks beside it
    prefetch                         fetching a tag, and preparing its look-ups
    folders, snapshots               `--folder`, with `program`, `secrets` and `cut_files`
    driver_folders, driver_snapshots the CUDA driver's cache
    snapshot_groups, archives        how both kinds of folder are stored
    process_watch, proof             what compiled outside the cache
    report, timeline, verdicts       what the journal's events add up to

Each of the command's Pythons runs `startup/sitecustomize.py`, which loads these by their paths:

    import_hook                      attaches each framework when it is imported
    compile_watch, import_clock      note compiles and imports in the journal
    code_watch, write_watch          tell `--folder` which code ran and which files are whole
    driver_hook                      waits for the driver's cache
"""
