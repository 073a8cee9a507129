"""The processes that own other processes: the launcher, the warden and the keepers.

They outlive an upgrade, and keepers are forked by the thousand. So this package uses the standard
library alone, starts no thread, and imports nothing lazily.
"""
