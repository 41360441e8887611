"""`fsdp-impl check --script` as a user meets it. test_check_script_proof.py has the long proof."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fsdp_impl.harness import UsageError
from fsdp_impl.harness.cli import main
from fsdp_impl.harness.launch import devices
from fsdp_impl.harness.scripts import sketches
from fsdp_impl.harness.scripts.verdicts import HIDDEN, MEMORY
from support.hosts import hosts, why_not
from support.scripts import assert_all_hold, judge, told, verdicts, write

pytestmark = pytest.mark.cpu_only

TWO_MODELS = """
    from torch.utils.data import DataLoader, TensorDataset

    assert sys.argv[1:] == ["--steps", "many"] and __name__ == "__main__"
    maker, critic = Net(4001), Net()  # the first has tensors that are sketched
    maker.a.append(nn.Dropout(0.2))
    shard(maker), shard(critic)
    optimizers = [torch.optim.AdamW(maker.parameters()), sgd(critic)]
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)
    torch.manual_seed(1 + rank)
    for number, [x] in enumerate(DataLoader(TensorDataset(torch.randn(400, 5)), 4, shuffle=True)):
        maker.set_requires_gradient_sync(number % 2 == 1)
        critic(maker(x)).square().mean().backward()
        if number % 2:
            nn.utils.clip_grad_norm_(maker.parameters(), 0.01)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
    raise AssertionError("it was not stopped")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(devices, "accelerator", lambda: None)
    return tmp_path


def test_a_script_with_two_models_accumulation_dropout_and_shuffling_holds(folder, capsys):
    write(folder, TWO_MODELS)
    assert main(["check", "--script", "train.py", "--world", "3", "--", "--steps", "many"]) == 0
    switch = "Safe to switch: fsdp_impl and FSDP2 both match the reference."
    assert capsys.readouterr().out.splitlines()[-1] == switch
    report = json.loads((folder / "fsdp-impl-check/report.json").read_text())
    assert (report["format_version"], report["verdict"], report["switch"]) == (1, "holds", switch)
    measures = report["results"][0]["measures"]
    assert {measure["step"] for measure in measures} == {0, 1, 2, 3}
    assert {"output", "clipped gradient", "optimizer state"} < {m["kind"] for m in measures}
    assert switch in (folder / "fsdp-impl-check/report.html").read_text()


def test_the_trained_model_keeps_its_names_though_another_is_sharded_first(folder):
    body = """
        teacher, student = shard(Net()), shard(Net())
        optimizer = sgd(student)
        with torch.no_grad():
            teacher(torch.ones(1, 5))
        train(student, optimizer)
    """
    report = judge(write(folder, body), steps=1)
    assert_all_hold(report)
    names = [each.name for each in report.results[0].measures if each.kind == "gradient"]
    assert names and "#" not in names[0]


def test_a_script_may_give_install_options(folder):
    body = """
        import fsdp_impl

        fsdp_impl.install(keep_gathered=0)
        train(shard(Net()))
    """
    assert_all_hold(judge(write(folder, body), steps=1))


def test_a_fault_of_fsdp2_is_placed_and_what_numbers_hide_is_flagged(folder, capsys):
    body = """
        with torch.device("meta"):
            model = Net(8)
        shard(model).to_empty(device="cpu")
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        optimizer = torch.optim.SGD([*model.a.parameters(), *model.b.parameters()], lr=0.1)
        train(model, optimizer, lambda _: print(model.a[0].weight.grad.norm().item()))
    """
    line = len(write(folder, body).read_text().splitlines())
    assert (
        main(
            [
                "check",
                "--script",
                "train.py",
                "--world",
                "2",
                "--steps",
                "1",
                "--engine",
                "fsdp2",
                "--out",
                "o",
            ]
        )
        == 1
    )
    printed = capsys.readouterr().out
    assert "after sharding: weight a.0.weight differs by" in printed
    assert "Equal shards after initialisation: ranks 0, 1 hold the same values of a.0" in printed
    assert "Weights that never move: no optimizer holds head.weight, head.bias" in printed
    assert f"A statistic of one shard: train.py, line {line} reads" in printed
    assert ElementTree.parse(folder / "o/junit.xml").find("testsuite").get("failures") == "2"


def test_a_number_of_the_whole_is_no_statistic_of_one_shard(folder):
    body = """
        def log(step):  # some rank's shard has the largest value
            print(model.head.weight.grad.abs().max().item(), float(model.head.weight.max()))

        train(model := shard(Net()), before_step=log)
    """
    assert_all_hold(judge(write(folder, body), steps=1))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


UNUSABLE = [
    ("loss_of(shard(Net()), 0).backward()", "never takes an optimizer step: it ended first"),
    (
        "torch.manual_seed(time.time_ns()); train(shard(Net()))",
        "not repeatable: when it ran again on the reference, weight a.0.weight changed",
    ),
    slow(
        "model = shard(Net()); model.b.append(nn.Dropout()); torch.seed(); train(model)",
        r"not repeatable: .* output model\(...\) in call 1 on rank \d changed at step 1",
    ),
    slow("print('no GPU here'); sys.exit()", "step: it printed 'no GPU here' and ended first"),
    slow("raise ImportError('no X') from OSError('no Y')", "no X, caused by OSError: no Y"),
    slow("train(Net())", "without having called fully_shard"),
    slow(
        "import argparse; argparse.ArgumentParser().error('no data')", "shards a model: .*no data"
    ),
    slow("shard(Net()).c", r"fails on the reference and FSDP2: .*'c' \(.*train.py, line \d+\)"),
    slow("torch.multiprocessing.spawn(print)", "starts its own ranks"),
    slow("while True: torch.ones(1, requires_grad=True).backward()", "1024 backwards"),
]


@pytest.mark.parametrize(("body", "words"), UNUSABLE)
def test_a_script_that_cannot_be_judged_is_told_why(folder, body, words):
    with pytest.raises(UsageError, match=words):
        judge(write(folder, body), steps=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.py", "Type: fsdp-impl check --script train.py"),
        ("train.py -- --lr 1", "Type: fsdp-impl check --script train.py -- --lr 1"),
        ("", "needs a JOB, or --script"),
        ("--script nowhere.py", "there is no file nowhere.py"),
        ("--script train.py --engine ddp", "fsdp_impl or fsdp2, not 'ddp'"),
        ("--script train.py --mesh 2x2", "a script chooses its own mesh"),
        ("--script train.py --world 2x2", "a script chooses its own mesh"),
        ("--script train.py --precision bf16", "a script chooses its own precision"),
        ("--script train.py --steps 0", "steps must be a positive number"),
    ],
)
def test_bad_usage_runs_nothing(folder, arguments, words, capsys):
    (folder / "train.py").write_text("open('ran', 'w')\nloss.backward()")
    assert main(["check", *arguments.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert words in line and not (folder / "ran").exists()


LAYOUTS = [(Shard(0), Shard(0)), (Shard(0), Shard(1)), (Replicate(), Shard(1))]


def tensors():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in [(1, 5), (3, 7, 2), (131, 3, 67)]]


def parts_and_noise():
    mesh, found = init_device_mesh("cpu", (2, 2)), []
    for tensor in tensors():
        for layout in LAYOUTS:
            sharded = distribute_tensor(tensor.clone(), mesh, layout, src_data_rank=None)
            part = sketches.part_of(sharded)
            sketches.LocalShard.of(sharded).fill_with_noise(3.0, "a label")
            found.append((part, sharded.full_tensor()))
    return found


def test_records_and_noise_do_not_depend_on_the_layout(ranks, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    by_rank = ranks(4, parts_and_noise)
    wholes = [tensor for tensor in tensors() for _ in LAYOUTS]
    for whole, found in zip(wholes, zip(*by_rank, strict=True), strict=True):
        added = sum(found[rank][0].values for rank in found[3][0].peers)
        np.testing.assert_allclose(added, sketches.part_of(whole).values, rtol=0, atol=1e-11)
        sketches.LocalShard.of(noise := torch.empty_like(whole)).fill_with_noise(3.0, "a label")
        assert torch.equal(found[3][1], noise) and 1 < noise.norm() < 6


@pytest.mark.parametrize("shape", [(70_000,), (1, 1, 70_000), (300, 301), (9000, 3, 3)])
def test_a_sketch_has_a_fixed_size_and_keeps_distances(shape, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    one_element = torch.zeros(shape)
    one_element.view(-1)[12_345] = 1
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for error in one_element, torch.ones(shape), noise:
        values = sketches.part_of(error).values
        assert values.shape == (257,)
        assert 0.4 < np.linalg.norm(values) / error.norm().item() < 2.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_last_bits_are_flipped_and_come_back(dtype, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    before = torch.tensor([[0.0, torch.inf, *range(1, 99)]] * 2, dtype=dtype).T
    shard = sketches.LocalShard.of(flipped := before.clone())
    shard.flip_last_bits(2**-7, "a label")
    moved = (flipped / before - 1)[2:].abs()
    assert torch.equal(flipped[:2], before[:2])
    assert 0.3 < (moved > 0).float().mean() < 0.7 and 2**-9 < moved.max() <= 2**-7
    shard.flip_last_bits(2**-7, "a label")
    assert torch.equal(flipped, before)


RIGHT = {
    "bf16, checkpointed, with a sum in bf16": """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model = Net(4001)
        model.a[2] = checkpoint_wrapper(model.a[2])
        shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        clip = lambda _: nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        train(model, torch.optim.AdamW(model.parameters()), clip)
    """,
    "hsdp": """
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        train(shard(Net(4001), mesh=mesh))
    """,
    "tensor parallel": """
        from torch.distributed.tensor import parallel

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        rank, model = mesh["dp"].get_local_rank(), Net(4004)
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model.a, mesh["tp"], plan)
        train(shard(model, mesh=mesh["dp"]))
    """,
    "this package's own functions": """
        import fsdp_impl

        model = Net()
        model.a.insert(1, nn.BatchNorm1d(7))
        policy = fsdp_impl.MixedPrecision(torch.bfloat16, torch.float32)
        fsdp_impl.auto_shard(model, mp_policy=policy, grad_reduction="sum")
        assert isinstance(model, fsdp_impl.FSDPModule)

        def more(step):
            with model.no_sync():
                loss_of(model, 50 + step).backward()
            loss_of(model, 70 + step).backward()
            fsdp_impl.clip_grad_norm_(model.parameters(), 0.1)

        def save(step):
            fsdp_impl.save_checkpoint("saved", model, optimizer)

        train(model, optimizer := sgd(model), more, save)
    """,
    "a closure, a frozen unit and torch.compile": """
        model = Net()
        model.a.requires_grad_(False)
        compiled, optimizer = torch.compile(shard(model)), torch.optim.Adam(model.parameters())
        for step in range(9):
            optimizer.zero_grad()
            optimizer.step(lambda: loss_of(compiled, step).backward())
    """,
    "a state dict that it distributes by hand": """
        from io import BytesIO
        from torch.distributed.tensor import distribute_tensor

        with torch.device("meta"):
            model = Net()
        stored, blank = Net().state_dict(), shard(model).state_dict()
        for name, like in blank.items():  # the first rank's values count
            stored[name] = distribute_tensor(stored[name] + rank, like.device_mesh, like.placements)
        model.load_state_dict(stored, assign=True)
        torch.save(copy.deepcopy(model.state_dict()), saved := BytesIO())
        saved.seek(0), torch.load(saved)
        train(model)
    """,
    "muon": """
        model = shard(Net(4002))
        matrices, rest = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        adam = torch.optim.Adam(rest)
        train(model, torch.optim.Muon(matrices), lambda _: (adam.step(), adam.zero_grad()))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_script_raises_no_alarm(folder, name):
    report = judge(write(folder, RIGHT[name]), world=4 if "(2, 2)" in RIGHT[name] else 3)
    uncompiled = " That holds without torch.compile, which was not judged."
    assert_all_hold(report, uncompiled if "compile" in name else "")
    assert [path.name for path in folder.iterdir()] == ["train.py"]


@pytest.mark.slow
def test_a_script_with_no_seed_raises_no_alarm(folder):
    script = write(folder, "train(shard(Net()))")
    script.write_text(script.read_text().replace("torch.manual_seed(0)", ""))
    assert_all_hold(judge(script))


@pytest.mark.slow
def test_with_dtensor_code_of_its_own_the_two_engines_are_compared(folder):
    body = """
        model = shard(Net(8))
        for weight in model.parameters():
            weight.detach().to_local().normal_()
        train(model)
    """
    report = judge(write(folder, body))
    assert verdicts(report) == {
        "against the reference": "skipped",
        "against FSDP2": "holds",
        MEMORY: "holds",
        HIDDEN: "holds",
    }
    assert re.search("cannot run on it, so FSDP2 is the .*'to_local'", told(report))
    assert "Equal shards after initialisation" in told(report)
    assert report.switch.startswith("Safe to switch: fsdp_impl matches FSDP2.")


ALIKE_IN_EVERY_RUN = {
    "A tie came apart: a.0.bias and b.0.bias": """
        with torch.device("meta"):
            model = Net()
        model.b[0].bias = model.a[0].bias
        model.to_empty(device="cpu").load_state_dict(Net().state_dict())
        train(shard(model))
    """,
    "Gradients that are never reduced": """
        model = Net()
        fully_shard(model.a), fully_shard(model.b)
        train(model)
    """,
    "no optimizer step changed any weight": """
        model = shard(Net())
        train(model, torch.optim.SGD(model.parameters(), lr=1e-20))
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("words", ALIKE_IN_EVERY_RUN)
def test_a_mistake_that_every_run_makes_is_flagged(folder, words):
    report = judge(write(folder, ALIKE_IN_EVERY_RUN[words]), engine="fsdp2")
    assert verdicts(report)[HIDDEN] == "differs" and words in told(report), told(report)


@pytest.mark.slow
def test_the_line_on_switching_tells_which_engine_is_wrong(folder):
    stale = "model = Net(); optimizer = sgd(model); train(shard(model), optimizer)"
    report = judge(write(folder, stale), steps=1)
    assert report.switch == "Not safe to switch: fsdp_impl crashed on mesh 2. FSDP2 differs too."
    assert "as it was before sharding" in told(report)

    local = """
        def normalise(step):
            gradient = model.a[0].weight.grad
            gradient = gradient.to_local() if hasattr(gradient, "to_local") else gradient
            gradient /= gradient.norm()

        train(model := shard(Net()), before_step=normalise)
    """
    report = judge(write(folder, local), steps=1)
    assert report.failures and "FSDP2 gives the same, so the script itself" in told(report)


def under_torchrun(*arguments):
    torchrun = "torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    command = [sys.executable, "-m", *f"{torchrun} -m fsdp_impl check --script".split()]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=500)


@pytest.mark.slow
def test_under_torchrun(folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write(folder, TWO_MODELS)
    run = under_torchrun("train.py", "--", "--steps", "many")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("Safe to switch: fsdp_impl and FSDP2 both match") == 1

    body = """
        model = shard(Net())
        if rank == 1 and hasattr(model.head.weight, "to_local"):
            raise KeyError("on this rank alone")
        if hasattr(model.head.weight, "to_local"):
            time.sleep(400)
        train(model)
    """
    run = under_torchrun(write(folder, body), "--engine", "fsdp2")
    assert run.returncode == 1 and "rank 1 raised KeyError: 'on this rank alone'" in run.stdout


def on_two_hosts(*arguments, folders=(".", ".")):
    """Two torchruns of two ranks, each in a network namespace. Gives their statuses and output."""
    if reason := why_not():
        pytest.skip(f"LEFT OUT: {reason}")
    with hosts(2) as made:
        torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr"
        words = [sys.executable, *torchrun.split(), made[0].address]
        started = [
            subprocess.Popen(
                [*host.prefix, *words, f"--node-rank={host.number}", "-m", "fsdp_impl", *arguments],
                cwd=folder,
                stdout=subprocess.PIPE,
                text=True,
            )
            for host, folder in zip(made, folders, strict=True)
        ]
        printed = "".join(each.communicate(timeout=500)[0] for each in started)
    return [each.returncode for each in started], printed


@pytest.mark.slow
def test_on_two_hosts_with_a_folder_each(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    hoards = """
    import socket
    assert socket.gethostname() == f"host{rank // 2}" and os.environ["LOCAL_WORLD_SIZE"] == "2"
    def hoard(optimizer, *_):  # only this package's shards are of a subclass
        kind = type(optimizer.param_groups[0]["params"][0])
        if rank == 3 and "HOARD" in os.environ and kind not in (DTensor, nn.Parameter):
            torch.ones(96 << 18)

    from torch.optim.optimizer import register_optimizer_step_pre_hook
    register_optimizer_step_pre_hook(hoard)
    """
    for own in (folders := [folder / "first", folder / "second"]):
        own.mkdir()
        write(own, hoards.rstrip(" ") + TWO_MODELS)
    arguments = "check", "--script", "train.py", "--", "--steps", "many"
    statuses, printed = on_two_hosts(*arguments, folders=folders)
    assert statuses == [0, 0] and "both match the reference" in printed.splitlines()[-1], printed
    monkeypatch.setenv("HOARD", "1")
    statuses, printed = on_two_hosts(*arguments, folders=folders)
    assert statuses[0] == 1 and "needs more memory" in printed.splitlines()[-1], printed


@pytest.mark.slow
def test_on_two_hosts_that_share_a_folder(folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (folder / "best.pt").write_text("mine")
    body = """
        import torch.distributed.checkpoint as dcp

        def save(step):
            dcp.save(model.state_dict(), checkpoint_id=f"run/{step}.tmp")
            if rank == 0:
                os.rename(f"run/{step}.tmp", f"run/{step}")
            torch.save(step, f"run/rank{rank}.pt")
            if (step, rank) == (1, 3):
                os.system("rm best.pt")

        assert not os.path.exists("run")
        train(model := shard(Net()), after_step=save)
    """
    status, printed = on_two_hosts("check", "--script", write(folder, body))
    assert status == [0, 0] and "up to step 2: then it was about to delete" in printed, printed
    assert sorted(p.name for p in folder.iterdir()) == ["best.pt", "fsdp-impl-check", "train.py"]

    status, printed = on_two_hosts("parity", "--steps", "3")
    assert status == [0, 0] and "Parity holds" in printed and "4 ranks" in printed
