"""Finds, starts, stops and upgrades a node from outside it, for the command and for `Client`.

Nothing here prints or imports click. A function with a message for the user takes a `Notify`.

`stop.py` and all that it calls also run inside other people's programs, through `Client`. So they
change no process-wide state, close every descriptor and reap every child, whatever is raised.

`status` and a plain `stop` must be quick. They import neither msgspec nor the config loader, so
`launch.py` and the store are imported inside the functions that need them.
"""
