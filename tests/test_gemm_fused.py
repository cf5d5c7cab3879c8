"""The fused operations match a product plus the collective, with all ranks in this process."""

import random

import pytest
import torch

import warpfit
from support.accuracy import assert_accurate
from support.gemm import FP8, NAMES, assert_product, operand, pin, reference, scales
from support.ranks import EmulatedRanks, delay, make_ranks, wait_for_faults
from warpfit import _fused

pytestmark = pytest.mark.targets("emulated-h100", "emulated-a6000", "gpu", "gpu-as-a6000")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def one_tiling(monkeypatch, target):
    """So that a test of many shapes compiles few kernels."""
    pin(monkeypatch, target, "block_rows=128,block_columns=128,cluster_blocks=2,splits=1", "block_rows=32,splits=1")


class Call:
    """Each rank's arguments, by name."""

    def __init__(self, target, world, rows, columns, depth, dtype=torch.float16, terms=False):
        self.arguments = []
        for _ in range(world):
            given = {"a": operand(target, dtype, rows, depth), "weight": operand(target, dtype, columns, depth)}
            if terms:
                given["a_scale"], given["weight_scale"] = scales(target, dtype, rows), scales(target, dtype, columns)
                given["bias"] = operand(target, torch.float32, columns)
            self.arguments.append(given)

    def check(self, ranks):
        ranks.prepare(self)
        self.verify(ranks.run(self))


class Gather(Call):
    def __call__(self, peers):
        return _fused.all_gather_gemm(peers=peers, return_gathered=True, **self.arguments[peers.rank])

    def verify(self, results):
        whole = {
            name: torch.cat([given[name] for given in self.arguments])
            for name in ("a", "a_scale")
            if name in self.arguments[0]
        }
        for given, (out, gathered) in zip(self.arguments, results, strict=True):
            assert torch.equal(gathered.float(), whole["a"].float())
            assert_product(out, **given | whole)


class Scatter(Call):
    def __init__(self, target, world, rows, *others, **options):
        super().__init__(target, world, rows * world, *others, **options)

    def __call__(self, peers):
        return _fused.gemm_reduce_scatter(peers=peers, **self.arguments[peers.rank])

    def verify(self, results):
        parts = torch.stack([reference(**given | {"bias": None}) for given in self.arguments])
        exact = parts.sum(0).tensor_split(len(results))
        plain = parts.to(results[0].dtype).float().sum(0).tensor_split(len(results))
        for rank, out in enumerate(results):
            bias = self.arguments[rank].get("bias", 0)
            assert_accurate(out, exact[rank] + bias, (plain[rank] + bias).to(out.dtype), out.dtype)


BOTH = pytest.mark.parametrize("operation", [Gather, Scatter], ids=["gather", "scatter"])


@BOTH
@pytest.mark.usefixtures("one_tiling")
@pytest.mark.parametrize("world", [1, 2, 3, 4, 8])
def test_any_number_of_ranks_and_rows(target, operation, world):
    ranks = make_ranks(target, world, 320, 256)
    for rows, columns, depth in [(320 // world, 72, 128), (1, 9, 21), (0, 8, 8), (3, 8, 0)]:
        operation(target, world, rows, columns, depth).check(ranks)


@BOTH
@pytest.mark.usefixtures("one_tiling")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, FP8], ids=NAMES.get)
@pytest.mark.targets("gpu", "gpu-as-a6000", "gpu-as-t4")
def test_every_type(target, operation, dtype):
    operation(target, 3, 50, 72, 100, dtype, terms=True).check(make_ranks(target, 3, 150, 256))


@BOTH
@pytest.mark.targets("emulated-h100", "gpu")
def test_the_largest_tile(monkeypatch, target, operation):
    """Couriers carry a reduce-scatter's tiles, some of which span two owners or end early."""
    pin(monkeypatch, target, "block_rows=256,blocks_across=2,sms=2,splits=1")
    ranks = make_ranks(target, 2, 600, 1024)
    for rows, columns, depth in [(300, 403, 40), (5, 8, 8)]:
        operation(target, 2, rows, columns, depth).check(ranks)


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.usefixtures("one_tiling")
@pytest.mark.parametrize(("rows", "pitch", "packs"), [(128, 64, False), (136, 64, True), (128, 128, True)])
def test_whole_tiles_of_own_rows_are_not_copied(target, rows, pitch, packs):
    ranks = make_ranks(target, 3, 3 * rows, 128)
    shards = [operand(target, torch.float16, rows, pitch)[:, :64] for _ in range(3)]
    weight = operand(target, torch.float16, 72, 64)

    def call(peers):
        return _fused.all_gather_gemm(shards[peers.rank], weight, peers)[0]

    plan = warpfit.explain(lambda _: call(ranks.peers[0]), weight)
    assert any(kernel.name == "gemm_pack" for kernel in plan.kernels) == packs
    ranks.prepare(call)
    for out in ranks.run(call):
        assert_product(out, torch.cat(shards), weight)


@BOTH
@pytest.mark.targets("emulated-h100", "gpu")
def test_bands_of_rows_may_span_shards(monkeypatch, target, operation):
    """Each shard has two rows of tiles. The own one is a band, and the other bands have three."""
    pin(monkeypatch, target, "block_rows=128,block_columns=128,cluster_blocks=2,splits=1")
    operation(target, 4, 512, 136, 8).check(make_ranks(target, 4, 2048, 272))


@pytest.mark.targets("emulated-h100")
def test_ranks_may_have_different_gpus(target):
    ranks = EmulatedRanks(["h100", "t4"], 64, 256, 20.0)
    Gather(target, 2, 21, 40, 100, torch.int8, terms=True).check(ranks)
    Scatter(target, 2, 21, 40, 100, FP8, terms=True).check(ranks)


@pytest.mark.usefixtures("one_tiling")
def test_calls_in_a_row_with_late_ranks(target):
    """Nothing but the calls themselves keeps the ranks together, so a stale flag or buffer would show."""
    world, chance = 3, random.Random(0)
    ranks = make_ranks(target, world, 450, 256)
    for _ in range(1 if target.kind == "emulated" else 100):
        calls = [chance.choice([Gather, Scatter])(target, world, chance.randint(1, 150), 72, 64) for _ in range(10)]
        late = [chance.randrange(world) for _ in calls]
        longest = 0.02 if target.kind == "emulated" else 0.0003
        for call in {type(call): call for call in calls}.values():
            ranks.prepare(call)
        delay(target, 0)  # Loads its kernel.

        def sequence(peers, calls=calls, late=late, longest=longest):
            results = []
            for call, rank in zip(calls, late, strict=True):
                delay(target, longest * chance.random() * (rank == peers.rank))
                results.append(call(peers))
            return results

        for call, results in zip(calls, zip(*ranks.run(sequence), strict=True), strict=True):
            call.verify(results)
    wait_for_faults(target)


def _all_nan(result):
    return all(tensor.isnan().all() for tensor in (result if isinstance(result, tuple) else [result]))


@BOTH
@pytest.mark.usefixtures("one_tiling")
def test_a_rank_that_never_arrives_is_reported(target, operation):
    ranks = make_ranks(target, 2, 64, 256, timeout=0.2)
    call = operation(target, 2, 8, 16, 16)
    ranks.prepare(call)
    for _ in range(2):  # The failure lasts.
        assert _all_nan(ranks.run(lambda peers: call(peers) if peers.rank == 0 else None)[0])
        with pytest.raises(RuntimeError, match="rank 1 did not answer within the timeout"):
            wait_for_faults(target)
    assert (ranks.buffers[1][1024:] == -1).all(), "a rank that has failed must not write to a peer"


@BOTH
@pytest.mark.usefixtures("one_tiling")
def test_a_rank_that_dies_after_the_meeting_is_reported(target, operation):
    """Rank 0 finds rank 1's word for the first meeting, taken from a sound call, and hears no more of it."""
    ranks, sound = (make_ranks(target, 2, 64, 256, timeout=0.2) for _ in range(2))
    call = operation(target, 2, 8, 16, 16)
    call.check(sound)
    ranks.buffers[0][64:128] = sound.buffers[0][64:128]  # What the peers write for the first meeting.
    assert _all_nan(ranks.run(lambda peers: call(peers) if peers.rank == 0 else None)[0])
    with pytest.raises(RuntimeError, match="rank 1 did not answer within the timeout"):
        wait_for_faults(target)


@pytest.mark.usefixtures("one_tiling")
@pytest.mark.parametrize(
    "other", [(Gather, 9, 16, 16), (Gather, 8, 16, 24), (Scatter, 8, 16, 16)], ids=["M", "K", "op"]
)
def test_ranks_that_disagree_are_reported(target, other):
    ranks = make_ranks(target, 2, 64, 256)
    calls = Gather(target, 2, 8, 16, 16), other[0](target, 2, *other[1:])
    ranks.prepare(lambda peers: calls[peers.rank](peers))
    assert all(map(_all_nan, ranks.run(lambda peers: calls[peers.rank](peers))))
    with pytest.raises(RuntimeError, match="made another call, or gave it another shape or type"):
        wait_for_faults(target)


@BOTH
@pytest.mark.usefixtures("one_tiling")
def test_a_slowed_link_gives_the_same_result(target, operation):
    ranks = make_ranks(target, 2, 402, 256)
    ranks.peers = [peers._replace(simulated_link_rate=1e6) for peers in ranks.peers]
    operation(target, 2, 201, 72, 64).check(ranks)


@BOTH
@pytest.mark.targets("gpu", "gpu-as-a6000")
def test_each_rank_replays_a_graph(target, operation):
    ranks = make_ranks(target, 2, 1024, 2048)
    call = operation(target, 2, 512, 1024, 1024, torch.bfloat16)
    ranks.prepare(call)
    graphs, results = [torch.cuda.CUDAGraph() for _ in ranks.peers], []
    for graph, peers in zip(graphs, ranks.peers, strict=True):
        with torch.cuda.graph(graph):
            results.append(call(peers))
    for _ in range(3):
        for given in call.arguments:
            given["a"].normal_()
        ranks.run(lambda peers: graphs[peers.rank].replay())
        call.verify(results)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("profile", ["a6000", "a40"])
def test_the_sizes_that_flux_cannot_run_on_these_gpus(target, profile):
    """Random projections stand for the whole results, which would take minutes in float64."""

    def assert_close(out, pairs):
        probe = torch.randn(out.shape[1], 8, device=out.device)
        exact = sum(a.float() @ (weight.T.float() @ probe) for a, weight in pairs)
        assert ((out.float() @ probe - exact).norm(dim=1) <= 4e-3 * exact.norm(dim=1)).all()

    ranks = make_ranks(target, 2, 4096, 2 * 12288)
    with warpfit.behave_as(profile):
        call = Scatter(target, 2, 2048, 12288, 49152 // 2)
        pairs = [(given["a"], given["weight"]) for given in call.arguments]
        assert_close(warpfit.gemm(*pairs[0]), pairs[:1])
        ranks.prepare(call)
        assert_close(torch.cat(ranks.run(call)), pairs)
        del call, pairs

        call = Gather(target, 2, 2048, 49152 // 2, 12288)
        ranks.prepare(call)
        a = torch.cat([given["a"] for given in call.arguments])
        for given, (out, _) in zip(call.arguments, ranks.run(call), strict=True):
            assert_close(out, [(a, given["weight"])])


@pytest.mark.parametrize(
    ("change", "rows", "words"),
    [
        ({"rank": 2}, 8, "rank is 2; it must be from 0 to 1"),
        ({"buffers": [0] * 9}, 9, "world_size is 9; it must be from 1 to 8"),
        ({"buffers": [0, 8]}, 8, "rank 1's buffer must be a multiple of 256"),
        ({"timeout": 0.0}, 8, "timeout_seconds is 0"),
        ({"buffer_bytes": 1100}, 8, "the buffers have 1100 bytes, and 8 rows of this width need 1280"),
        ({}, 7, "a has 7 rows, which 2 ranks cannot share; pad them to 8"),
    ],
)
def test_bad_calls_say_what_is_wrong(change, rows, words):
    a, weight = (torch.empty(count, 16, dtype=torch.float16, device="meta") for count in (rows, 16))
    peers = _fused.Peers(0, [0, 0], 1 << 20)._replace(**change)
    with pytest.raises(ValueError, match=f"warpfit.parallel.gemm_reduce_scatter: .*{words}"):
        warpfit.explain(_fused.gemm_reduce_scatter, a, weight, peers, gpu="a6000")
