"""The files of a Ray session: logs, sockets and spilled objects."""
