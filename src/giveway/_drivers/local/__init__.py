"""The local driver schedules real processes on one machine, and is reached by a Unix socket.

Imports point down this list:

- `server` starts and stops everything, once it has locked the state folder.
- `api` answers clients' requests.
- `driver` connects the engine to the machine, and stores each decision before it is carried out.
- `executor` carries decisions out, and reports what becomes of each run.
- `mig` changes the GPUs' MIG layouts.
- `runs` starts and follows supervisors. `state` keeps the records that outlast a server.
- `host` knows the machine's GPUs and users.
"""
