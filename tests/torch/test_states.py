import datetime
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.torch import (
    ShardAdamW,
    ShardedSoftmaxHead,
    ShardSGD,
    load_optimizer,
    save_optimizer,
)
from mpsoftmax.torch.distributed import drift
from tests.forks import start_process
from tests.torch import test_guard
from tests.torch.ranks import on_ranks

OPTIMIZERS = {
    "ShardSGD": lambda t, h: [torch.optim.SGD(t, 0.1, 0.9), ShardSGD(h, 0.1, 0.9)],
    "ShardAdamW": lambda t, h: [torch.optim.AdamW(t, 0.01), ShardAdamW(h, 0.01)],
    "Adam": lambda t, h: [torch.optim.Adam([{"params": t}, {"params": h.parameters()}], 0.01)],
}
STOCK = ["Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]


class Training:
    def __init__(self, make, classes=37):
        torch.manual_seed(0)
        self.trunk = torch.nn.Linear(5, 8)
        self.head = ShardedSoftmaxHead(classes, 8, bias=True, seed=0)
        self.modules = [self.trunk, self.head]
        self.optimizers = make(list(self.trunk.parameters()), self.head)

    def step(self, number):
        """Every rank has the same batch, so the trunk needs no DDP."""
        generator = torch.Generator().manual_seed(number)
        x, y = torch.randn(6, 5, generator=generator), torch.randint(37, (6,), generator=generator)
        self.head(self.trunk(x), y).backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[-1]["lr"] *= 0.9

    def save(self, folder):
        self.head.save(folder)
        if not dist.is_initialized() or dist.get_rank() == 0:
            torch.save(self.trunk.state_dict(), folder / "trunk.pt")
        for number, optimizer in enumerate(self.optimizers):
            save_optimizer(self.modules, optimizer, folder / str(number))

    def load(self, folder):
        self.head.load(folder)
        self.trunk.load_state_dict(torch.load(folder / "trunk.pt"))
        for number, optimizer in enumerate(self.optimizers):
            load_optimizer(self.modules, optimizer, folder / str(number))
        return self

    def weights(self):
        arrays = self.head.get_weight(), self.head.get_bias(), self.trunk.weight.detach().numpy()
        return np.concatenate([array.ravel() for array in arrays])


def stock(name):
    return lambda t, h: [getattr(torch.optim, name)([*t, *h.parameters()], lr=0.01)]


@pytest.mark.parametrize("name", [*OPTIMIZERS, *STOCK])
def test_a_loaded_optimizer_goes_on_bit_for_bit(name, tmp_path):
    make = OPTIMIZERS.get(name) or stock(name)
    first, fresh, used = Training(make), Training(make), Training(make)
    used.step(7)
    for number in range(2):
        first.step(number)
    first.save(tmp_path)
    for training in (first, fresh.load(tmp_path), used.load(tmp_path)):
        training.step(2)
        training.step(3)
        assert np.array_equal(training.weights(), first.weights())


def test_state_takes_its_parameters_layout_and_type(tmp_path):
    def start():
        conv = torch.nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        return conv, torch.optim.SGD(conv.parameters(), torch.tensor(0.1), momentum=0.9)

    (conv, optimizer), (other, loaded) = start(), start()
    conv(torch.randn(2, 3, 5, 5).bfloat16()).sum().backward()
    optimizer.step()
    save_optimizer(conv, optimizer, tmp_path)
    load_optimizer(other, loaded, tmp_path)
    expected, state = optimizer.state[conv.weight], loaded.state[other.weight]
    torch.testing.assert_close(state, expected, rtol=0, atol=0, check_stride=True)
    assert torch.is_tensor(loaded.param_groups[0]["lr"])


def test_what_does_not_fit_is_named_and_changes_nothing(tmp_path):
    saved = Training(stock("Adam"))
    saved.step(0)
    saved.save(tmp_path)

    def refusal(training):
        with pytest.raises(ValueError) as error:
            load_optimizer(training.modules, training.optimizers[0], tmp_path / "0")
        assert not training.optimizers[0].state
        return str(error.value)

    assert "the state of Adam, not of SGD" in refusal(Training(stock("SGD")))
    assert "[37, 8] there, and [40, 8] here" in refusal(Training(stock("Adam"), classes=40))
    assert "4 parameters in 1 groups" in refusal(Training(OPTIMIZERS["Adam"]))
    (piece,) = (tmp_path / "0").glob("*.safetensors")
    piece.write_bytes(piece.read_bytes()[:-1] + b"x")
    assert f"{piece} is damaged" in refusal(Training(stock("Adam")))

    with pytest.raises(ValueError, match="none of the given modules"):
        save_optimizer(saved.trunk, saved.optimizers[0], tmp_path / "1")
    factored = Training(stock("Adafactor"))
    factored.step(0)
    with pytest.raises(ValueError, match="no meaning on other ranks"):
        factored.save(tmp_path)


@on_ranks(3, ["gloo"])
def test_an_optimizer_that_starts_with_a_state_loads_without_asking_whose_it_is(tmp_path):
    first, fresh = Training(stock("Adagrad")), Training(stock("Adagrad"))
    first.step(0)
    first.save(tmp_path)
    with mock.patch.object(drift, "ranks_agree", side_effect=AssertionError):
        fresh.load(tmp_path)
    for training in (first, fresh):
        training.step(1)
    assert np.array_equal(fresh.weights(), first.weights())


def one_ranks_fault_skips_the_step_on_all(rank):
    def wrap(trunk):
        return DistributedDataParallel(trunk, broadcast_buffers=False)

    for kind, fault, cause in [
        ("fused sgd", "input", "the statistics of Sequential.1 on rank 1"),
        ("fused adamw", "loss", "the loss on rank 1"),
        ("stock", "head", "the gradient of ShardedSoftmaxHead.weight on rank 1"),
    ]:
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        training = test_guard.Training(kind, scaler=scaler, wrap=wrap, seed=rank)
        assert training.step(0) is None
        before = training.state()
        assert training.step(1, fault if rank == 1 else None) == cause
        test_guard.assert_same(training.state(), before)
        assert scaler.get_scale() == 4


def run_rank(rank, size, step, folder):
    torch.set_num_threads(1)
    test_guard.DEVICE = torch.device("cpu")
    store = Path(folder, f"store{step}").as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=200), size, rank)
    for name, make in OPTIMIZERS.items():
        training = Training(make)
        if step:
            training.load(folder / name)
        training.step(step)
        training.save(folder / name)
    if size == 3:
        one_ranks_fault_skips_the_step_on_all(rank)
    dist.destroy_process_group()


@pytest.mark.slow
def test_8_to_3_to_1_to_16_ranks_follow_one_that_never_stopped(tmp_path):
    for step, size in enumerate([8, 3, 1, 16]):
        ranks = [start_process(run_rank, rank, size, step, tmp_path) for rank in range(size)]
        for process in ranks:
            process.join()
        assert [process.exitcode for process in ranks] == [0] * size
    for name, make in OPTIMIZERS.items():
        moved, unbroken = Training(make).load(tmp_path / name), Training(make)
        start = unbroken.weights()
        for step in range(5):
            unbroken.step(step)
        moved.step(4)
        error = np.linalg.norm(moved.weights() - unbroken.weights())
        assert error < 1e-4 * np.linalg.norm(unbroken.weights() - start)
