"""What `import torch` calls when the device is plugged in."""

import atexit
import os

DEVICE, BACKEND = "sim", "simccl"


def register():
    import torch
    import torch.distributed as dist

    # The harness hides GPUs from its CPU ranks in this way.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "" or hasattr(torch, DEVICE):
        return
    import _simulator

    from simulator import device, operators

    def communicator(store, rank, size, timeout):
        return _simulator.Communicator(dist.ProcessGroupGloo(store, rank, size, timeout), timeout)

    _simulator.register_device()
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dist.Backend.register_backend(BACKEND, communicator, devices=[DEVICE])
    operators.register()
    atexit.register(_simulator.let_transfers_end)
