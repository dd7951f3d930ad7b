import multiprocessing
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import mm_datamodule
from mm_datamodule import PackingDataLoader
from mm_datamodule.batching.lockstep import flag_device, steps_in_lockstep
from tests import tiny
from tests.batching.samples import processed


def steps_of(letters, size):
    return [("".join(step), total) for step, (total,) in steps_in_lockstep(letters, size, lambda step: [len(step)])]


def test_one_process_ends_with_its_last_item():
    assert (steps_of("", 3), steps_of("abcd", 3)) == ([], [("abc", 3), ("d", 1)])


@pytest.mark.parametrize(
    ("config", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_the_flag_goes_where_the_backend_takes_it(config, device):
    assert flag_device(config) == device


@pytest.mark.parametrize(("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu")])
def test_torch_describes_backends_as_flag_device_expects(backend, device):
    assert flag_device(str(dist.distributed_c10d.BackendConfig(dist.Backend(backend)))) == device


def train(rank, folder, model, samples):
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=3, timeout=timedelta(seconds=90))
    letters = steps_of("abcde"[: rank * 2 + 1], 2)
    ddp = torch.nn.parallel.DistributedDataParallel(model)  # which fails if a step leaves the tower out
    loader = PackingDataLoader(samples, max(sample["input_ids"].numel() for sample in samples) if samples else 8)
    losses = []
    for batch in loader:
        loss = ddp(**batch).loss
        loss.backward()
        losses.append(loss.item())
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.save((letters, losses, loader.consumed_samples, gradient), folder / str(rank))
    dist.destroy_process_group()


@pytest.mark.slow
def test_uneven_ranks_end_together_with_no_sample_lost(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, processor = tiny.build("idefics3")
    text, one, two, _ = processed("idefics3", processor)
    shards = [[two, one, two], [one], [text]]  # the text needs a filler with an image beside it
    mm_datamodule.use_packed_attention(model)  # the ranks import it only as they unpickle the model
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([type(model).__module__])  # so that the three pay for the imports once
    ranks = [context.Process(target=train, args=(n, tmp_path, model, shard)) for n, shard in enumerate(shards)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(200)
    finally:
        for process in ranks:
            process.kill()
    assert [process.exitcode for process in ranks] == [0, 0, 0]

    letters, losses, consumed, gradients = zip(*(torch.load(tmp_path / str(n)) for n in range(3)), strict=True)
    assert letters == ([("a", 5), ("", 3), ("", 1)], [("ab", 5), ("c", 3), ("", 1)], [("ab", 5), ("cd", 3), ("e", 1)])
    assert consumed == (3, 1, 1)
    assert losses[1][1:] == [0, 0]
    assert losses[2][1:] == [0, 0]
    for sample in shards[0] + shards[1] + shards[2]:
        (model(**sample, labels=sample["input_ids"]).loss / 3).backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(gradients, (expected,) * 3, rtol=1e-3, atol=1e-4)
