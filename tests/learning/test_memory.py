import numpy as np
import pytest
import torch

from clbench import Memory, RunError
from clbench.learning.state import state_bytes
from support.runs import batch_of, open_task


@pytest.fixture
def task(lab):
    return open_task(lab.start("replay"), 0)


def test_the_reservoir_holds_every_image_equally_often(task):
    held = np.zeros(30)
    for trial in range(150):
        memory = Memory(6)
        for start in (0, 10, 20):
            batch = task._batch(np.arange(start, start + 10), (trial, start), augment=False)
            memory.offer(batch, number=torch.arange(start, start + 10))
        held[[int(number) for number in memory.sample(batch, 6).extras["number"]]] += 1
    assert held.sum() == 150 * 6
    np.testing.assert_allclose(held.reshape(3, 10).mean(axis=1) / 150, 0.2, atol=0.03)


def test_images_are_stored_unaugmented_and_charged(task):
    memory = Memory(8)
    memory.offer(batch_of(task))
    remembered, original = (
        t.map(lambda batch: batch.images) for t in (task.select([]).with_memory(memory), task)
    )
    assert torch.equal(remembered, original[:8])
    assert state_bytes(memory) >= 8 * 8 * 8 * 3


def test_draws_are_positional(task):
    memory, batch = Memory(30), batch_of(task)
    memory.add(task, range(30))
    first, again, other = (memory.sample(batch, 8, purpose).images for purpose in ("a", "a", "b"))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_it_cannot_be_overfilled(task):
    memory = Memory(3)
    memory.add(task, [29, 0])
    with pytest.raises(RunError, match="overfill"):
        memory.add(task, [1, 2])
    assert memory.labels.tolist() == task.labels[[29, 0]].tolist()
