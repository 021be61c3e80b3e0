"""Where runs are carried out. A launcher is a module with two functions.

`require(request)` refuses what cannot work, before anything is planned. `launch(request, specs)` starts
the runs, and returns the ids of the jobs that it leaves running.
"""
