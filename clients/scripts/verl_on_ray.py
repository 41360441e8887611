"""verl's trainer with its workers on a Ray cluster that was running before the script chose."""

import os
import sys

import ray.cluster_utils

head = {"num_cpus": 20, "num_gpus": 2, "object_store_memory": 100 << 20, "include_dashboard": False}
cluster = ray.cluster_utils.Cluster(initialize_head=True, head_node_args=head)
try:
    os.environ["RAY_ADDRESS"] = cluster.address
    if sys.argv.pop(1) == "fsdp_impl":
        import fsdp_impl

        fsdp_impl.install(report_every=2)
    import runpy

    runpy.run_module("verl.trainer.sft_trainer_ray", run_name="__main__", alter_sys=True)
finally:
    ray.shutdown()
    cluster.shutdown()
