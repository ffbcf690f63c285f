"""TensorFlow servers that share hosts. Each sees only its own half of a GPU, and has a ready cluster spec.

python examples/tensorflow_servers.py cluster.json
"""

import os
import sys

import gpulease


def serve():
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    spec = resolver.cluster_spec()
    if resolver.task_type != "chief":
        print("sees", repr(os.environ["CUDA_VISIBLE_DEVICES"]))
        tf.distribute.Server(spec, job_name=resolver.task_type, task_index=resolver.task_id).join()
    tf.config.experimental_connect_to_cluster(spec, job_name="chief")
    with tf.device("/job:ps/task:0"):
        total = tf.Variable(0.0)
    for index in range(spec.num_tasks("worker")):
        with tf.device(f"/job:worker/task:{index}"):
            part = tf.reduce_sum(tf.ones((10, 10)) * (index + 1))
        total.assign_add(part)
    return float(total.numpy())


roles = {
    "chief": {"gpus": 0},
    "ps": {"gpus": 0},
    "worker": {"size": 3, "gpus": 0.5, "serves": True},  # Stopped when the chief has returned
}
with gpulease.connect(sys.argv[1]) as client:
    print("total:", gpulease.run_group(client, serve, roles=roles, timeout="10m").result()[0])
