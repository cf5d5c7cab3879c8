"""How the planner uses tuning records, and passes over bad ones. Nothing here compiles or runs."""

import os
import random
import threading
from pathlib import Path

import pytest

import warpfit
from support.tuning import HEADING, candidates, record_of, text_of, trying, tuning_from
from warpfit import _native
from warpfit._cli.operations import all_operations
from warpfit._cli.tune import records

OPERATIONS = {operation.name: operation for operation in all_operations()}
CALL = OPERATIONS["attention"].call({"length": 3000})
OTHER_CALL = OPERATIONS["attention"].call({"length": 3001})


def plan_of(call=CALL, gpu="h100"):
    return warpfit.explain(call.function, *call.args, gpu=gpu, **call.options)


def launches(call=CALL, gpu="h100", choice=None):
    with trying(choice):
        return plan_of(call, gpu).kernels


@pytest.fixture
def path(tmp_path):
    with tuning_from(tmp_path / "tuning.txt") as path:
        yield path


@pytest.fixture
def record():
    return record_of(candidates(CALL, "h100"))


def write(path, *parts):
    path.write_text("".join(part if isinstance(part, str) else text_of(part) for part in parts), encoding="utf-8")
    _native.reload_tuning()


def test_a_record_changes_its_own_plan_and_explain_says_so(path, record, capfd):
    records.save(path, record)
    assert launches() == launches(choice=record["choice"]) != launches(choice="")
    assert plan_of().tuning == f"the record at {path}:3 chose {record['choice']} (2.0 -> 1.0 us)"
    assert plan_of().tuning in str(plan_of())
    assert launches(OTHER_CALL) == launches(OTHER_CALL, choice="")
    assert plan_of(OTHER_CALL).tuning is None
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("winner", ["attention_forward_portable", ""])
def test_a_record_outlives_a_change_in_the_untuned_tiling(path, record, capfd, winner):
    prints = {each["choice"]: each["fingerprint"] for each in candidates(CALL, "h100")["candidates"]}
    once_untuned = next(each for choice, each in prints.items() if choice.startswith("attention_forward_hopper:"))
    write(path, HEADING, record | {"plans": f"{once_untuned} -> {prints[winner]}"})
    assert launches() == launches(choice=winner)
    assert capfd.readouterr().err == ""


def test_a_record_falls_with_a_change_of_the_untuned_kernel(path, record):
    prints = {each["choice"]: each["fingerprint"] for each in candidates(CALL, "h100")["candidates"]}
    write(path, HEADING, record | {"plans": f"{prints['attention_forward_portable']} -> {prints[record['choice']]}"})
    assert "untuned plan differs" in plan_of().tuning
    assert launches() == launches(choice="")


def test_a_pin_overrides_a_record_and_off_turns_records_off(path, record, monkeypatch):
    records.save(path, record)
    with monkeypatch.context() as pinned:
        pinned.setenv("WARPFIT_KERNEL", "hopper")
        assert launches() == launches(choice="")
    with tuning_from("off"):
        assert launches() == launches(choice="")
        assert _native.tuning_status()["path"] is None


def test_the_default_file_is_among_the_users_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("WARPFIT_TUNING")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert _native.tuning_status() == {"path": str(tmp_path / "warpfit/tuning.txt"), "records": 0, "damage": []}


def test_a_profile_takes_the_records_of_its_cards_but_a_card_only_its_own(path, record):
    write(path, HEADING, record | {"gpu": "NVIDIA H100 80GB HBM3 (sm_90, 132 SMs)"})
    assert launches() == launches(choice=record["choice"])
    assert "another GPU" in plan_of(gpu="h200").tuning
    assert "another GPU" in plan_of(gpu="h100-pcie").tuning


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"gpu": "NVIDIA A10 (sm_86, 72 SMs)"}, "for another GPU"),
        ({"gpu": "H100 (sm_90, 16 SMs)"}, "for another GPU"),
        ({"plans": "00000000 -> 00000000"}, "untuned plan differs"),
        ({"choice": "attention_forward_hopper"}, "not the plan that was timed"),
        ({"choice": "attention_forward_quantum"}, "does not offer"),
        ({"choice": "hopper"}, "does not offer"),
        ({"choice": "attention_forward_hopper:warps=64"}, "does not offer"),
        ({"choice": "attention_forward_hopper:warps=0"}, "does not offer"),
        ({"choice": "attention_forward_hopper:stages=99"}, "does not offer"),
        ({"choice": "attention_forward_hopper:colour=3"}, "does not offer"),
        ({"choice": "attention_forward_hopper:warps="}, "does not offer"),
        ({"choice": ":::"}, "does not offer"),
    ],
)
def test_a_record_that_does_not_stand_is_passed_over_with_one_warning(path, record, capfd, change, reason):
    write(path, HEADING, record | change)
    assert launches() == launches() == launches(choice="")
    assert reason in plan_of().tuning
    (warning,) = capfd.readouterr().err.splitlines()
    assert warning.startswith("warpfit: warning: attention, ")
    assert f"{path}:2" in warning
    assert reason in warning


def test_a_record_cannot_lower_the_precision(path):
    found = candidates(OPERATIONS["attention"].call({"length": 3000, "precision": "int8_fp8"}), "h100")
    lossy = [index for index, each in enumerate(found["candidates"]) if "int8" in each["choice"]]
    exact = candidates(CALL, "h100")
    for chosen in [found["candidates"][index] for index in lossy]:
        write(path, HEADING, record_of(exact | {"candidates": [exact["candidates"][0], chosen]}))
        assert "does not offer" in plan_of().tuning
    assert lossy


def test_no_damage_to_a_file_gives_a_plan_that_tuning_would_not_try(path, record):
    allowed = [launches(choice=each["choice"]) for each in candidates(CALL, "h100")["candidates"]]
    whole, rng = (HEADING + text_of(record)).encode(), random.Random(0)
    for trial in range(len(whole) + 300):
        damaged = bytearray(whole[:trial])
        for _ in range(rng.randint(1, 3) if trial >= len(whole) else 0):
            damaged[rng.randrange(len(whole))] = rng.choice([*b"0123456789\n\0 ,=", rng.randrange(256)])
        path.write_bytes(damaged)
        _native.reload_tuning()
        assert launches() in allowed


@pytest.mark.parametrize("lost", ["problem", "gpu", "choice", "plans", "time"])
def test_a_damaged_record_is_named_and_leaves_its_neighbours_alone(path, record, capfd, lost):
    other = record_of(candidates(OTHER_CALL, "h100"))
    write(path, HEADING, other, {key: value for key, value in record.items() if key != lost}, record)
    assert _native.tuning_status()["records"] == 2
    assert f"the record at {path}:7 has no {lost} line" in capfd.readouterr().err
    assert launches() == launches(choice=record["choice"])
    assert launches(OTHER_CALL) == launches(OTHER_CALL, choice=other["choice"])


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  # mine\n\n\t").replace(" ", " \xa0"),
        lambda text: text.rstrip(),
        lambda text: text.replace("warps=", "lost=") + text,
    ],
)
def test_a_file_may_be_saved_by_any_editor_or_joined_to_another(path, record, capfd, retyped):
    path.write_bytes(retyped(HEADING + text_of(record)).encode())
    _native.reload_tuning()
    assert launches() == launches(choice=record["choice"])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"warpfit tuning records, format 2\nwhatever\n", "has format 2"),
        (b"my thesis\n", "is not UTF-8 text that starts with"),
        (HEADING.encode("utf-16"), "is not UTF-8 text that starts with"),
    ],
)
def test_a_foreign_file_is_passed_over_and_never_overwritten(path, capfd, content, reason):
    path.write_bytes(content)
    _native.reload_tuning()
    assert reason in capfd.readouterr().err
    assert launches() == launches(choice="")
    with pytest.raises(ValueError, match=f"{reason}.*name another file"):
        records.writable_path()
    assert path.read_bytes() == content


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_not_read(path, make):
    make(path)
    assert _native.tuning_status()["damage"] == [f"{path} is not a file"]


def test_saving_replaces_one_record_and_keeps_every_other_line(path, record):
    kept = (
        f"{HEADING}# The rack by the window\n{text_of(record | {'gpu': 'T4 (sm_75, 40 SMs)'})}problem half a record\n"
    )
    write(path, kept, record | {"time": "old"})
    records.save(path, record)
    assert path.read_text().startswith(kept)
    assert "old" not in path.read_text()
    assert launches() == launches(choice=record["choice"])
    records.save(path, record | {"choice": ""})
    assert path.read_text() == kept


def test_a_link_stays_a_link_and_writers_lose_no_record(path, record):
    path.symlink_to(path.with_name("shared") / "records.txt")
    real = records.writable_path()
    writers = [threading.Thread(target=records.save, args=(real, record | {"gpu": f"GPU {n}"})) for n in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert path.is_symlink()
    assert _native.tuning_status()["records"] == 8


ATTENTION = {"heads": 32, "kv_heads": 8, "length": 2048}
FORMAT_1_PROBLEMS = [
    ("attention", ATTENTION | {"causal": True, "softcap": 30.0, "mask": "padding", "alibi": True, "sinks": True}),
    ("attention", ATTENTION | {"window": (128, None), "value_dim": 64, "dtype": "fp16", "precision": "int8_fp8"}),
    ("attention-backward", ATTENTION | {"kv_length": 4000, "deterministic": True}),
    ("attention-varlen", {}),
    ("attention-with-cache", {"batch": 4, "page_size": 16, "fp8": True, "rotary": True}),
    ("aqlm", {"rows": 4}),
    ("aqlm", {"scheme": (1, 16), "group": 16}),
    ("gemm", {"m": 512, "dtype": "int8", "bias": True}),
]


def test_a_file_of_format_1_opens_whole_and_its_problems_are_still_recognised():
    """The file must never change. Its choices may go out of date, and its times were never measured."""
    with tuning_from(Path(__file__).with_name("data") / "tuning-format-1.txt"):
        assert _native.tuning_status() | {"path": None} == {
            "path": None,
            "records": len(FORMAT_1_PROBLEMS),
            "damage": [],
        }
        for name, flags in FORMAT_1_PROBLEMS:
            assert "another GPU" not in plan_of(OPERATIONS[name].call(flags), "h200").tuning


@pytest.mark.parametrize("gpu", ["t4", "a100", "rtx4090", "h100", "b200"])
def test_every_candidate_is_a_plan_of_its_own_within_the_limits(gpu):
    limits, counts = _native.profiles()[gpu], []
    for operation in OPERATIONS.values():
        for call in list(operation.common_calls())[::3]:
            plans = [launches(call, gpu, each["choice"]) for each in candidates(call, gpu)["candidates"]]
            counts.append(len(plans))
            assert plans[0] == launches(call, gpu)
            for kernel in (kernel for plan in plans for kernel in plan):
                assert kernel.shared_bytes <= limits["shared_bytes_per_block"]
                assert kernel.threads <= limits["threads_per_block"]
    assert 4 < max(counts) <= 64
