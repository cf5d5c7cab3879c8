"""The second copy of a layer's codes that `Linear.prepare` makes, as kernels/aqlm/linear_sorted.cuh reads it.

It is (strips, parts, records, bytes). A feature's codes in a strip of the columns are dealt into one list for each part
of the codebook, of `steps` codes for each of 8 lanes. A record holds 8 codes for each lane of a warp.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_LANES = 8
_LANE_ITEMS = 8
_RECORD_BYTES = 800
_MOST_STRIP_GROUPS = 512
_FEWEST_ENTRIES = 2**15  # A smaller codebook takes so few parts that scanning all the codes for each is as fast.
_MOST_BITS_PER_CODE = 28  # With the published codes, 5.5 bits for each weight.
_CODES_AT_ONCE = 2**21  # Sorting takes some 120 bytes for each.


@dataclass(frozen=True)
class Layout:
    parts: int
    steps: int
    #: How many entries of the next part the kernel holds too. It affects only the order.
    overlap: int = 0

    @property
    def strip_groups(self) -> int:
        return self.parts * self.steps * _LANES

    @property
    def record_features(self) -> int:
        return 4 * _LANE_ITEMS // self.steps

    def holding(self, shared_bytes: int, entries: int) -> "Layout":
        """For a kernel with this much shared memory, of which its copies of the input take the rest."""
        return replace(self, overlap=shared_bytes // 16 - _LANES * (self.strip_groups + 1) - entries // self.parts)

    def shape(self, codes: Tensor) -> tuple[int, int, int, int]:
        features, groups, _ = codes.shape
        return -(-groups // self.strip_groups), self.parts, -(-features // self.record_features), _RECORD_BYTES


def layouts(codes: Tensor, entries: int) -> Iterator[Layout]:
    """Those that waste little on padding, with the longest lists first, since they have the fewest strays."""
    if entries < _FEWEST_ENTRIES:
        return
    for steps in (8, 4, 2, 1):
        for parts in (2, 4, 8, 16, 32):
            layout = Layout(parts, steps)
            bits = 8 * torch.Size(layout.shape(codes)).numel()
            if layout.strip_groups <= _MOST_STRIP_GROUPS and bits <= _MOST_BITS_PER_CODE * codes.numel():
                yield layout


def sort_codes(codes: Tensor, entries: int, layout: Layout, out: Tensor) -> None:
    """Fills `out`, an int8 tensor of the layout's shape."""
    features, groups, _ = codes.shape
    strips, parts, records, _ = out.shape
    # Padding repeats a feature's own codes, which meet zeros of the input.
    columns = torch.arange(strips * layout.strip_groups, device=codes.device) % groups
    batch = max(_CODES_AT_ONCE // (len(columns) * layout.record_features), 1)
    for first in range(0, records, batch):
        count = min(batch, records - first)
        rows = torch.arange(count * layout.record_features, device=codes.device) + first * layout.record_features
        values = codes[rows[:, None] % features, columns, 0].view(-1, layout.strip_groups)
        positions = _deal(values.long() & (entries - 1), entries, layout)
        by_lane = [
            items.view(count, -1, 4, strips, parts, layout.steps, _LANES)
            .permute(3, 4, 0, 2, 6, 1, 5)
            .reshape(strips, parts, count, 4 * _LANES, _LANE_ITEMS)
            for items in (values.gather(1, positions), positions.short())
        ]
        ninth_bits = (by_lane[1] >> 8 << torch.arange(_LANE_ITEMS, device=codes.device)).sum(-1)
        planes = by_lane[0].contiguous().view(torch.int8), by_lane[1].to(torch.int8), ninth_bits.to(torch.int8)
        out[:, :, first : first + count] = torch.cat([plane.flatten(3) for plane in planes], 3)
    _SOURCES[out] = weakref.ref(codes), _stamp(codes)


def _deal(codes: Tensor, entries: int, layout: Layout) -> Tensor:
    """For each row, the position of the code that goes in each place of the lists."""
    part, bank = _choose_parts(codes, entries, layout), codes % _LANES
    # Each step of a list takes a code of each bank. A bank with too many doubles up from the last step backwards, so
    # that the steps that have conflicts are few, and are those that the scarce banks leave room in.
    turn = _ranks(part * _LANES + bank, torch.zeros_like(codes))
    step = torch.minimum(turn, 2 * layout.steps - 1 - turn).clamp(min=0)
    place = _ranks(part, (2 * step + (turn >= layout.steps)) * _LANES + bank)
    length = layout.steps * _LANES
    # What a list has no room for fills the ends of the others.
    strays = place >= length
    wanted = (part * length + place).masked_fill(strays, layout.strip_groups)
    taken = torch.zeros(len(codes), layout.strip_groups + 1, dtype=torch.int8, device=codes.device)
    free = taken.scatter(1, wanted, 1)[:, :-1].argsort(dim=1, stable=True)
    return torch.where(strays, free.gather(1, (strays.cumsum(1) - 1).clamp(min=0)), wanted).argsort(1)


def _choose_parts(codes: Tensor, entries: int, layout: Layout) -> Tensor:
    """Where the part before holds a code's entry too, takes the one that evens out the lists, and then their banks."""
    size, length = entries // layout.parts, layout.steps * _LANES
    part, shared, no_keys = codes // size, codes % size < layout.overlap, torch.zeros_like(codes)

    def tally(kinds: Tensor, amounts: Tensor) -> Tensor:
        return torch.zeros_like(codes).scatter_add(1, kinds, amounts.to(codes.dtype))

    # How many go back: cuts each row's sorted codes into equal lists, which on average start amid the overlaps.
    middles_passed = ((codes - layout.overlap // 2) // size + 1).clamp(max=layout.parts)
    first_cut = (layout.parts - middles_passed).sum(1, keepdim=True) // layout.parts - length * (layout.parts - 1) // 2
    quota = tally(part, _ranks(no_keys, codes) < first_cut + part * length).gather(1, part)

    # Which: those whose bank is the fuller here. A shared code counts half in each of its parts.
    here = part * _LANES + codes % _LANES
    before = (here - _LANES) % (layout.parts * _LANES)
    halves = tally(here, 2 - shared.long()) + tally(before, shared)
    gone = 2 * _ranks(2 * here + shared, no_keys) - tally(here, shared).gather(1, here)
    harm = halves.gather(1, before) - halves.gather(1, here) + 2 * gone
    goes_back = shared & (_ranks(2 * part + shared, harm + 2**14) < quota)
    return (part - goes_back.long()) % layout.parts


def _ranks(kinds: Tensor, keys: Tensor) -> Tensor:
    """Each element's rank by key among those of its kind in its row. Keys are below 2^16."""
    ordered, order = (kinds.int() << 16 | keys.int()).sort(dim=1, stable=True)
    ranks = torch.arange(kinds.shape[1], device=kinds.device) - torch.searchsorted(ordered, ordered >> 16 << 16)
    return torch.empty_like(ranks).scatter(1, order, ranks)


#: The codes that each sorted copy was made from, and their state at the time.
_SOURCES = WeakTensorKeyDictionary()


def _stamp(codes: Tensor) -> tuple[int, int]:
    return codes.data_ptr(), 0 if codes.is_inference() else codes._version


def is_current(sorted_codes: Tensor, codes: Tensor) -> bool:
    """Whether the copy was made from these codes, and PyTorch has seen no change to them since."""
    source = _SOURCES.get(sorted_codes)
    return source is not None and source[0]() is not None and source[1] == _stamp(codes)
