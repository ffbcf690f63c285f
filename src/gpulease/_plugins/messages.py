"""The names of the messages between broker and agent. They travel on Dask's own streams, in order."""

PLUGIN_NAME = "gpulease"
PINGS_PER_TIMEOUT = 10

# From an agent
JOIN = "gpulease-join"  # identity, offer, seconds_left
CONDITION = "gpulease-condition"  # uuid, condition
ENDED = "gpulease-ended"  # report. Sent once the task's processes are idle or gone.
READINGS = "gpulease-readings"  # readings, unopened
REMARK = "gpulease-remark"  # lease, text. For that task's client, or with no lease for all clients.
PING = "gpulease-ping"

# From the broker
PONG = "gpulease-pong"
GRANT = "gpulease-grant"  # Comes just before Dask's own "compute-task"
REVOKE = "gpulease-revoke"  # lease. End it, whether or not its task has started.
LEAD = "gpulease-lead"  # key, members. In place of a grant for the task that stands for a group.
DISBAND = "gpulease-disband"  # key. Stop leading that group.
RECALL = "gpulease-recall"  # lease. End it, unless its task has started.
PARDON = "gpulease-pardon"  # uuid. Forget that GPU's fault.
