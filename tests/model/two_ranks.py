"""One of the two gloo processes of test_training.py. Usage: torchrun ... two_ranks.py STORE"""

import copy
import math
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tiny import correlated, mlp, randn, relative_error, run, saved, transformer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import qkernels as qk
from qkernels import cli

STORE, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
DATA = [randn(100, 40, seed=1), 5 * randn(30, 40, seed=2) ** 3]
CORRELATED = [correlated(100, 40, seed=1), correlated(120, 40, seed=2).flip(1)]


def calibrated(batches, **recipe):
    model = mlp()
    report = qk.quantize_model(
        model, "fp8", "int8_tensor", static=True, calibrate=lambda m: [m(x) for x in batches], **recipe
    )
    return model, report


def assert_same_state(model, other):
    for name, tensor in model.state_dict().items():
        assert torch.equal(tensor.float(), other.state_dict()[name].float()), name


def check_calibration(alone):
    for smooth, (expected, expected_report) in alone.items():
        # Each rank has its own data; then one has it all, and the other none.
        for batches in ([DATA[RANK]], DATA * RANK):
            model, report = calibrated(batches, smooth=smooth)
            assert_same_state(model, expected)
            assert report.layers[0].error == pytest.approx(expected_report.layers[0].error, rel=1e-3)


def with_gptq(batches):
    model = mlp()
    options = {"rounding": "gptq", "smooth": 0.5, "rotate": "auto", "static": True}
    qk.quantize_model(model, "int4", "int8_tensor", calibrate=lambda m: [m(x) for x in batches], **options)
    return model


def check_gptq(expected):
    """Sums in another order may move a code, but every rank must get the same ones."""
    x = torch.cat(CORRELATED)
    for batches in ([CORRELATED[RANK]], CORRELATED * RANK):
        model, both = with_gptq(batches), [None, None]
        dist.all_gather_object(both, model)
        assert_same_state(*both)
        assert relative_error(model(x), expected(x)) < 0.2 * relative_error(mlp()(x), expected(x))


def command(source, out):
    options = f"--weight int4+int8 --bits 6 --rounding gptq --text {source}/text.txt --out {out}"
    assert cli.main(["quantize", str(source), *options.split()]) == 0


def check_the_command(source):
    out = STORE.with_name("shared")
    with mock.patch.object(dist, "init_process_group"), mock.patch.object(dist, "destroy_process_group"):
        command(source, out)
    dist.barrier()
    shared, alone = (run(qk.from_pretrained(folder)) for folder in (out, source / "alone"))
    assert relative_error(shared, run(transformer("llama"))) < 1.2 * relative_error(
        alone, run(transformer("llama"))
    )


def check_failures_reach_every_rank():
    with pytest.raises(ValueError, match=r"'0'.*NaN"):
        with_gptq([DATA[0] * (math.nan if RANK else 1)])
    with pytest.raises(RuntimeError, match="shapes" if RANK else "another process"):
        with_gptq([DATA[0], randn(1, 40 + RANK)])
    with pytest.raises(ValueError, match=r"'0'.*NaN"):
        calibrated([DATA[0] * (math.nan if RANK else 1)])
    with pytest.raises(RuntimeError, match="shapes" if RANK else "another process"):
        calibrated([randn(1, 40 + RANK)])


def check_training(wrap, simulate):
    """Two ranks with a batch each must take the steps that one process takes with both."""
    model, _ = calibrated([DATA[RANK]], smooth=0.5, simulate=simulate)
    single, start, wrapped = copy.deepcopy(model), model[0].bias.clone(), wrap(model)
    for trained, batches in ((wrapped, [DATA[RANK]]), (single, DATA)):
        optimizer = torch.optim.SGD(trained.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            (sum(trained(x).square().mean() for x in batches) / len(batches)).backward()
            optimizer.step()
    for parameter, expected in zip(model.parameters(), single.parameters(), strict=True):
        torch.testing.assert_close(getattr(parameter, "full_tensor", parameter.detach)(), expected)
    assert not torch.equal(single[0].bias, start)
    return model


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def main():
    torch.set_num_threads(1)
    alone = {smooth: calibrated(DATA, smooth=smooth) for smooth in (0.5, "auto")}
    gptq, source = with_gptq(CORRELATED), saved(transformer("llama"), STORE.with_name(f"llama{RANK}"))
    (source / "text.txt").write_text("".join(f"Line {index} of a ledger.\n" for index in range(60)))
    with mock.patch.object(dist, "is_torchelastic_launched", return_value=False):
        command(source, source / "alone")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=STORE.as_uri(), rank=RANK, world_size=2)
    check_calibration(alone)
    check_gptq(gptq)
    check_the_command(source)
    check_failures_reach_every_rank()
    check_training(DistributedDataParallel, simulate=True)
    # Frozen codes need no broadcast, and gloo has none for float8.
    check_training(lambda model: DistributedDataParallel(model, broadcast_buffers=False), simulate=False)
    sharded = check_training(shard, simulate=True)
    with pytest.raises(ValueError, match="sharded"):
        qk.save(sharded, STORE.with_name(f"checkpoint{RANK}"))
    with pytest.raises(ValueError, match="sharded"):
        qk.freeze(sharded)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
