"""`warpfit tune`: trials, races, and programs that are watched."""

import math
import shlex
import sys
from unittest import mock

import pytest
import torch

import warpfit
from support.tuning import record_of, tuning_from
from warpfit import _native
from warpfit._cli import timing
from warpfit._cli.tune import race, records, trial, watcher
from warpfit._explain import intercept

needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


@pytest.fixture
def path(tmp_path):
    with tuning_from(tmp_path / "tuning.txt") as path:
        yield path


@pytest.fixture
def watched(path):
    """Tunes two problems among three candidates each, of which the last is said to win. Yields the outcomes."""
    outcomes, find = [], _native.candidates

    def few(*args):
        found = find(*args)
        return found | {"candidates": found["candidates"][:3]}

    def time_in_turns(contenders, check, device):
        for name, call in contenders.items():
            check(name, call())
        return {name: timing.Timing(1e-3 / (1 + place)) for place, name in enumerate(contenders)}

    with (
        mock.patch.object(_native, "candidates", few),
        mock.patch.object(timing, "time_in_turns", time_in_turns),
        mock.patch.object(timing, "time_briefly", lambda call, *_: call() or 1.0),
        watcher.Watcher(path, outcomes.append, 2, watcher.is_tunable),
    ):
        yield outcomes


def operands(target, length=40):
    return (
        torch.randn(3, 1, length, 2, 64, generator=torch.Generator().manual_seed(0)).half().to(target.device).unbind()
    )


@pytest.mark.targets("emulated-h100", "gpu", "gpu-as-t4")
def test_a_watched_call_is_tuned_once_and_later_calls_take_the_winner(target, watched):
    q, k, v = operands(target)
    untuned = warpfit.explain(warpfit.attention, q, k, v)
    first, second = warpfit.attention(q, k, v), warpfit.attention(q, k, v)
    (outcome,) = watched
    assert (outcome.candidates, outcome.failures, outcome.skipped) == (3, {}, None)
    tuned = warpfit.explain(warpfit.attention, q, k, v)
    assert f"chose {outcome.choice} (1000.0 -> 333.3 us)" in tuned.tuning
    assert tuned.kernels != untuned.kernels
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k, v)))
    for out in (first, second):
        torch.testing.assert_close(out.double(), expected.transpose(1, 2), atol=2e-3, rtol=0)

    for length in (41, 42):
        warpfit.attention(*operands(target, length))
    assert [each.skipped for each in watched] == [None, None, "--limit has been reached"]
    assert _native.tuning_status()["records"] == 2


@pytest.mark.targets("emulated-h100", "gpu")
def test_an_old_record_goes_when_the_untuned_plan_wins(target, watched, path):
    q, k, v = operands(target)
    found = _native.candidates(*intercept(warpfit.attention, (q, k, v), {}), None)
    records.save(path, record_of(found))
    with mock.patch.object(race, "_LEAST_GAIN", 10):
        warpfit.attention(q, k, v)
    assert watched[0].choice == race.UNTUNED
    assert warpfit.explain(warpfit.attention, q, k, v).tuning is None


@pytest.mark.targets("emulated-h100", "gpu")
@pytest.mark.parametrize("fault", ["one wrong row", "no work", "an error"])
def test_a_candidate_that_fails_is_reported_and_never_saved(target, watched, fault):
    choices, try_choice, fill = [], _native.try_choice, watcher._PLAIN_FILL

    def faulty_fill(operator, inputs, options, outputs):
        if not (choices and choices[-1]):
            fill(operator, inputs, options, outputs)
        elif fault == "an error":
            raise RuntimeError("the launch failed")
        elif fault == "one wrong row":
            fill(operator, inputs, options, outputs)
            outputs[0][0, 17, 1] *= 1.02

    with (
        mock.patch.object(_native, "try_choice", lambda choice: (choices.append(choice), try_choice(choice))),
        mock.patch.object(watcher, "_PLAIN_FILL", faulty_fill),
    ):
        out = warpfit.attention(*operands(target))
    (outcome,) = watched
    assert len(outcome.failures) == 2
    assert all(("launch failed" if fault == "an error" else "wrong result") in why for why in outcome.failures.values())
    assert outcome.choice == race.UNTUNED
    assert _native.tuning_status()["records"] == 0
    assert torch.equal(out, warpfit.attention(*operands(target)))


def test_calls_on_the_cpu_are_left_alone(watched):
    assert warpfit.attention(*torch.ones(3, 1, 4, 1, 8)).eq(1).all()
    assert watched == []


def test_a_twin_has_the_strides_the_alignment_and_the_values_but_other_memory():
    whole = torch.arange(1000, dtype=torch.float16)
    for tensor in (whole[3:903].view(30, 30)[::2, 1:].T, whole[5:9].expand(7, 4), whole[:0], whole[7]):
        twin = trial._twin(tensor)
        assert torch.equal(twin, tensor)
        assert twin.stride() == tensor.stride()
        assert twin.untyped_storage().data_ptr() != whole.data_ptr()
        assert tensor.numel() == 0 or twin.data_ptr() % 256 == tensor.data_ptr() % 256


def test_the_distance_of_results_sees_one_row_and_misplaced_infinities(monkeypatch):
    monkeypatch.setattr(trial, "_COMPARED_AT_ONCE", 64)
    expected = torch.ones(3, 50, 4)
    expected[1, 7] = torch.tensor([math.nan, -math.inf, 1, 1])

    def distance(index, value):
        actual = expected.clone()
        actual[index] = value
        return trial.largest_row_distance(actual, expected)

    assert distance((0, 0, 0), 1) == 0
    assert distance((2, 49, 3), 2) == pytest.approx(0.5)
    assert distance((2, 49, 3), math.nan) == distance((1, 7, 0), 0) == distance((1, 7, 1), math.inf) == math.inf
    assert trial.largest_row_distance(torch.tensor([2**30]), torch.tensor([2**30 + 1])) == math.inf


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "name an operation, or a command"),
        ("tune --program", "name an operation, or a command"),
        ("tune gemm-reduce-scatter", "cannot be tuned"),
        ("tune --program no-such-program", "no-such-program cannot be run"),
        ("tune --program true", "made no call of warpfit on a GPU"),
        ("tune --program false", "ended with status 1"),
        pytest.param("tune attention", "needs a GPU", marks=needs_no_gpu),
    ],
)
def test_the_command_says_what_is_wrong(path, command, line, message):
    assert message in command(line, status=1).err


def test_the_command_needs_a_file_and_no_pin(command, monkeypatch):
    assert "name one in WARPFIT_TUNING" in command("tune --program true", status=1).err
    monkeypatch.setenv("WARPFIT_KERNEL", "portable")
    assert "WARPFIT_KERNEL is set" in command("tune attention", status=1).err


_TRAINING_AND_DECODING = """
import torch, warpfit
q, k, v = torch.randn(3, 2, 300, 4, 64, device="cuda").half().unbind()
caches = torch.zeros(2, 2, 512, 4, 64, device="cuda").half()
lengths = torch.tensor([100, 7], device="cuda").int()
for _ in range(2):
    warpfit.attention(q.requires_grad_(), k, v, causal=True).sum().backward()
    warpfit.attention_with_cache(q.detach()[:, :1], *caches, lengths, k=k[:, :1], v=v[:, :1])
assert caches.any(-1).sum() == 2 * 2 * 4 and torch.equal(caches[0, 1, 7], k[1, 0])
"""


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_a_program_is_tuned_as_it_runs(path, command):
    printed = command(f"tune --program {sys.executable} -c {shlex.quote(_TRAINING_AND_DECODING)}")
    assert "Problems tuned: 3." in printed.out


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("gpu", [None, "t4", "rtx4090"])
@pytest.mark.parametrize(
    "problem",
    [
        "attention --heads 6 --kv-heads 2 --length 777 --head-dim 96 --causal",
        "attention --heads 4 --length 2500 --head-dim 64 --precision int8_fp8",
        "attention-backward --heads 6 --kv-heads 2 --length 777 --causal",
        "attention-with-cache --batch 3 --kv-length 3000",
        "aqlm --scheme 2x8 --rows 3 --in-features 2048 --out-features 1000",
        "aqlm --scheme 1x16 --rows 1 --in-features 2048 --out-features 1000",
        "gemm -m 300 -n 1000 -k 2056",
    ],
)
def test_every_candidate_of_a_problem_is_right(path, command, monkeypatch, problem, gpu):
    """The exit status would be 1 if one were not."""
    if gpu:
        monkeypatch.setenv("WARPFIT_BEHAVE_AS", gpu)
    assert "Problems tuned: 1." in command(f"tune {problem}").out
