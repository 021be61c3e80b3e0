"""How a batch is divided: into micro-batches that follow each other, and each of those among processes."""

from dataclasses import dataclass

from clbench.learning.batches import batch_bounds


@dataclass(frozen=True)
class Share:
    """Rows of a batch."""

    own: range
    together: range
    """Those that all processes work on at this moment. They share BatchNorm statistics and negatives."""
    whole: int
    is_spread: bool = False
    """False where every process has all of `together`."""

    @classmethod
    def of_all(cls, images: int) -> "Share":
        return cls(range(images), range(images), images)

    @property
    def is_whole(self) -> bool:
        return len(self.own) == self.whole and not self.is_spread

    @property
    def rows(self) -> slice:
        return slice(self.own.start, self.own.stop)

    def of(self, images: int) -> "Share":
        """The like share of another batch. It can be empty."""
        own, together = (
            range(images * part.start // self.whole, images * part.stop // self.whole)
            for part in (self.own, self.together)
        )
        return Share(own, together, images, self.is_spread)


def shares_of(images: int, micro_batch: int | None, rank: int, processes: int) -> list[Share]:
    shares = []
    for start, stop in batch_bounds(images, micro_batch * processes if micro_batch else images):
        count = stop - start
        if processes == 1 or count < processes:
            shares.append(Share(range(start, stop), range(start, stop), images))
        else:
            own = range(start + count * rank // processes, start + count * (rank + 1) // processes)
            shares.append(Share(own, range(start, stop), images, is_spread=True))
    return shares
