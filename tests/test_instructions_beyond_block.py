"""Clusters and flags, held to one meaning as in test_instructions.py."""

import torch

import test_instructions
from emulator.runner import Probe, TensorMap
from test_instructions import EVERY_GPU, words

check = test_instructions.check


def test_blocks_of_a_cluster_receive_each_others_boxes(check):
    given = words(32, 32)
    rows = TensorMap((32, 32, 1, 1, 1), (128, 0, 0, 0), (32, 8, 1, 1, 1), 16)
    probe = Probe(
        "cluster_exchange",
        threads=128,
        blocks=4,
        shared_bytes=2064,
        map=rows,
        header="beyond_block.cuh",
        cluster_blocks=2,
    )
    check(probe, given, given.view(2, 1, 512).repeat(1, 2, 1))


def test_a_kernel_that_started_on_time_does_not_wait_for_its_turn(check):
    given = words(32)
    check(Probe("copy_in_turn", threads=32, header="beyond_block.cuh"), given, given)


@EVERY_GPU
def test_a_flag_hands_data_over(check, architecture):
    probe = Probe("flag_hand_over", architecture, threads=64, header="beyond_block.cuh")
    check(probe, torch.tensor([12345, 0]), torch.tensor([2, 12345, 12345, 1]))


@EVERY_GPU
def test_a_word_hands_itself_over(check, architecture):
    probe = Probe("word_hand_over", architecture, threads=64, header="beyond_block.cuh")
    check(probe, torch.tensor([2**40 + 7, 0]), torch.tensor([2, 2**40 + 7]))
