"""BatchSampler deals each row once in an epoch."""

import collections
import itertools
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import ranks
import thresher
from replicas import Mlp, adamw, attach, in_threads, train
from testbed.processes import Shard
from thresher.torch import BatchSampler

ROWS = 2000


@pytest.fixture
def job():
    with thresher.Server(metrics_listen=None) as shard:
        yield {"servers": shard.address, "job": "test"}


class Reader:
    """A worker that notes the rows of its steps."""

    def __init__(self, batch_size=4, shuffle=True, **options):
        self.model = Mlp()
        self.optimizer = adamw(self.model)
        self.replica = attach(self.model, self.optimizer, **options)
        self.sampler = BatchSampler(self.replica, ROWS, batch_size, seed=3, shuffle=shuffle)
        self.rows = []

    def read(self, batches, seconds=0.0):
        for batch in batches:
            time.sleep(seconds)
            self.rows += list(map(int, batch))
            train(self.model, self.optimizer, self.replica.member, [self.replica.step])
        return self


@pytest.mark.parametrize("kind", [{"elastic": True}, {"pace": "own"}])
def test_unequal_workers_read_each_row_of_an_epoch_once(job, kind):
    def work(rank):
        reader = Reader([8, 4, 5][rank], rank=rank, world_size=3, **job, **kind)
        assert reader.replica.samples == [8, 4, 5][rank]
        reader.read(reader.sampler, seconds=0.002 * 4**rank).replica.finish()
        return reader.rows

    read = in_threads(work, 3)
    counts = collections.Counter(itertools.chain(*read))
    assert counts.keys() == set(range(ROWS))
    assert counts.total() - ROWS < 8  # One batch reaches into the next epoch.
    assert len(read[0]) > 2 * len(read[2]) > 0
    assert read[0] != sorted(read[0])


def test_workers_in_lockstep_take_turns_and_resume_at_the_same_rows(job):
    def work(rank, name, state=None):
        reader = Reader(7, rank=rank, world_size=3, **job | {"job": name})
        if state is not None:
            reader.replica.load_state_dict(state)
        else:
            state = reader.read(itertools.islice(reader.sampler, 10)).replica.state_dict()
        reader.read(reader.sampler).replica.finish()
        return reader.rows, state

    read, states = zip(*in_threads(lambda rank: work(rank, "first"), 3), strict=True)
    assert len(set(map(len, read))) == 1
    assert set(itertools.chain(*read)) == set(range(ROWS))
    assert sum(map(len, read)) - ROWS < 21
    again = in_threads(lambda rank: work(rank, "second", states[rank])[0], 3)
    assert again == [each[70:] for each in read]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_portable_state_goes_on_after_the_rows_that_were_dealt(job, tmp_path):
    first = Reader(shuffle=False, elastic=True, **job)
    first.read(itertools.islice(first.sampler, 30))
    dcp.save({"replica": first.replica.portable}, checkpoint_id=tmp_path)
    first.replica.close()
    second = Reader(shuffle=False, elastic=True, **job | {"job": "second"})
    dcp.load({"replica": second.replica.portable}, checkpoint_id=tmp_path)
    second.read(itertools.islice(second.sampler, 30)).replica.finish()
    assert second.replica.step == 60
    assert min(second.rows) > max(first.rows)


def test_workers_in_lockstep_share_an_epoch_by_their_batches(job):
    def work(rank):
        optimizer = adamw(model := Mlp())
        batch_size, accumulation = [(20, 3), (4, 1)][rank]
        with attach(model, optimizer, rank=rank, world_size=2, samples=1 + rank, **job) as replica:
            return list(BatchSampler(replica, 640, batch_size, accumulation=accumulation))

    large, small = in_threads(work, 2)
    assert (len(large), len(small)) == (30, 10)
    assert sorted(itertools.chain(*large, *small)) == list(range(640))


def test_a_sampler_that_is_made_later_in_lockstep_is_dealt_its_rows(job):
    def work(rank):
        reader = Reader(rank=rank, world_size=2, **job)
        reader.read(itertools.islice(reader.sampler, 3)).rows.clear()
        reader.read(BatchSampler(reader.replica, 400, 4)).replica.finish()
        return reader.rows

    assert sorted(itertools.chain(*in_threads(work, 2))) == list(range(400))


def test_a_death_and_a_restarted_shard_repeat_no_row_and_skip_few():
    shards = [Shard("127.0.0.2:0")]
    job = {"servers": shards[0].address, "job": "test", "elastic": True, "world_size": 2}

    def work(rank):
        reader = Reader(shuffle=False, rank=rank, **job)
        reader.read(itertools.islice(reader.sampler, 20), seconds=0.003)
        if rank == 1:
            reader.replica.close()
            return reader.rows
        reader.read(itertools.islice(reader.sampler, 100), seconds=0.003)
        shards[0].kill()
        shards.append(Shard(job["servers"]))
        reader.read(reader.sampler).replica.finish()
        return reader.rows

    try:
        read = list(itertools.chain(*in_threads(work, 2)))
    finally:
        shards[-1].kill()
    assert len(read) == len(set(read)) >= ROWS - ROWS // 8


def test_an_elastic_job_resumes_after_the_rows_of_its_checkpoint(job):
    first = Reader(shuffle=False, elastic=True, **job)
    state = first.read(itertools.islice(first.sampler, 100), 0.001).replica.state_dict()
    first.replica.close()
    second = Reader(shuffle=False, elastic=True, **job)
    second.replica.load_state_dict(state)
    second.read(second.sampler).replica.finish()
    assert 400 <= second.rows[0] <= 400 + ROWS // 4
    assert second.rows == list(range(second.rows[0], ROWS))


def load_with_workers(rank, job):
    reader = Reader(elastic=True, **job)
    loader = DataLoader(
        torch.arange(ROWS), batch_sampler=reader.sampler, num_workers=2, persistent_workers=True
    )
    reader.read(loader).read(loader).replica.finish()
    return reader.rows, reader.sampler.epoch


def test_a_loader_with_workers_of_its_own_gives_whole_epochs(job):
    ((rows, epoch),) = ranks.run(load_with_workers, 1, job)
    assert sorted(rows[:ROWS]) == sorted(rows[ROWS:]) == list(range(ROWS))
    assert rows[:ROWS] != rows[ROWS:]
    assert epoch == 1


def read_in_a_site(rank, job):
    optimizer = adamw(model := DistributedDataParallel(Mlp()))
    replica = attach(model, optimizer, elastic=True, **job)
    rows = []
    for batch in BatchSampler(replica, 400, 5):
        rows += batch
        train(model, optimizer, rank, [replica.step])
    replica.finish()
    return rows, replica.samples


def test_the_ranks_of_a_site_share_its_batches(job):
    (first, samples), (second, _) = ranks.run(read_in_a_site, 2, job)
    assert sorted(first + second) == list(range(400))
    assert samples == 10


def test_sizes_that_make_no_sense_are_refused(job):
    with Reader(elastic=True, **job).replica as replica:
        with pytest.raises(ValueError, match="num_rows is 0"):
            BatchSampler(replica, 0, 4)
        with pytest.raises(TypeError, match="integer"):
            BatchSampler(replica, 10, 2.5)
