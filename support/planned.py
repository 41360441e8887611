"""Training with the lines that `plan` prints, on real ranks, with torch's allocator watched."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import numpy
import torch
import torch.distributed as dist
import transformers

import fsdp_impl
from fsdp_impl._torch.distributed import all_gather_flat
from fsdp_impl.harness.plan.lines import lines_between
from fsdp_impl.harness.plan.logits import Logits
from fsdp_impl.harness.plan.workload import Workload
from support.allocations import peak_in
from support.long_context import flash_attention_everywhere

OWN_LOSS = "loss = model(**inputs, labels=targets).loss"


def save_in_numpy(pin_memory):
    """`save_on_cpu` for a CPU: numpy's memory is the host, which torch's allocator does not see."""

    def pack(tensor):
        values = numpy.empty(tensor.nbytes + 8, numpy.uint8)  # an empty array has no stride
        room = torch.from_numpy(values)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        return room.copy_(tensor.detach())

    return torch.autograd.graph.saved_tensors_hooks(pack, torch.clone)


@contextmanager
def messages_in_numpy():
    """Gloo is given copies. Its threads would free the ring's tensors unseen by the profiler."""

    def send(collective, sent, times):
        values = sent.view(torch.uint8).numpy()
        received = torch.from_numpy(values.repeat(times, 0)).view(sent.dtype)
        collective(received, torch.from_numpy(values.copy()).view(sent.dtype))
        return received.clone()

    def all_to_all(sent, taken, given, _):
        sizes = {"output_split_sizes": taken, "input_split_sizes": given}
        return send(partial(dist.all_to_all_single, **sizes), sent, 1)

    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", lambda t, n, _: send(all_gather_flat, t, n), "CPU")
    library.impl("all_to_all_single", all_to_all, "CPU")
    try:
        yield
    finally:
        library._destroy()


def peak_with_its_lines(folder, run, more_inputs=lambda tokens: {}):
    """Two steps of a plain script, to which the lines that lead to `run` are added."""
    setup, microbatch = lines_between(Workload(run.mesh, seq_len=run.seq_len), run, Logits())
    passes = "\n".join(microbatch or ["loss = ...", "loss.backward()"])
    config = transformers.AutoConfig.from_pretrained(folder)
    config.use_cache = config.get_text_config().use_cache = False
    auto = "AutoModelForImageTextToText" if run.images else "AutoModelForCausalLM"
    names = {
        "torch": torch,
        "model_class": getattr(transformers, auto),
        "name": folder,
        "device": "cpu",
        "count": run.batch * run.seq_len,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.autograd.graph, "save_on_cpu", save_in_numpy))
        if run.context_parallel:
            stack.enter_context(flash_attention_everywhere())
            stack.enter_context(messages_in_numpy())
        profile = stack.enter_context(torch.profiler.profile(profile_memory=True))
        if not run.qlora:
            names["model"] = names["model_class"].from_config(config)
        exec("\n".join(setup), names)
        model = names["model"].train()
        model.config.use_cache = False
        if not isinstance(model, fsdp_impl.FSDPModule):
            fsdp_impl.auto_shard(model)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        stack.enter_context(torch.profiler.record_function("training"))
        for _ in range(2):
            for _ in range(run.microbatches):
                tokens = torch.randint(100, (run.batch, run.seq_len))
                given = names | {"targets": tokens.roll(-1, 1)}
                given["inputs"] = {"input_ids": tokens} | more_inputs(tokens)
                exec(passes.replace("loss = ...", OWN_LOSS), given)
                given.clear()
            optimizer.step()
            optimizer.zero_grad()
    return peak_in(profile, since="training")
