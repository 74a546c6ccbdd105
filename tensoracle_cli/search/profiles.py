"""Profiles that suit the samples' sizes: static shapes are faster than a range, and padding need not be computed."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from tensoracle_cli.declaration import AxisRange, AxisRanges
from tensoracle_cli.errors import InputError
from tensoracle_cli.evaluation.reference import Fp32Reference
from tensoracle_cli.ir.skipping import TOKENS
from tensoracle_cli.model import shapes
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.search.changes import Change

_MOST_PROFILES = 8  # Each adds to the time of a build.
_MOST_SIZES = 3
_WORTH_A_SIZE = 0.04  # The share of the work that one more size must save.
_WORTH_SKIPPING = 0.1  # The share of the positions that are padding.


class ProfileChoices:
    def __init__(self, fp32: Fp32Reference, open_axes: Collection[str], mask: str | None, *, may_pad: bool) -> None:
        """`open_axes` are those whose sizes the user has not given. With `may_pad`, padding needs no flag."""
        self._fp32 = fp32
        self._config = fp32.config
        self._mask = fp32.config.skip_padding or mask
        self._may_pad = may_pad
        self._open_axes = open_axes
        graph = fp32.graph
        places = {shapes.axis_name(graph, place): place for place in shapes.dynamic_places(graph)}
        self._padded = {shapes.axis_name(graph, place) for place in fp32.plain.shapes.padded}
        self._ranges = {name: fp32.plain.shapes.ranges[place] for name, place in places.items() if name in open_axes}
        self._ranges = {name: sizes for name, sizes in self._ranges.items() if sizes.min < sizes.max}
        self._sizes: dict[str, list[int]] = {name: [] for name in self._ranges}
        self._tokens = []
        self._positions = 0
        for batch in fp32.batches():
            for name, sizes in self._sizes.items():
                sizes.append(batch[places[name][0]].shape[places[name][1]])
            if self._mask:
                self._tokens.append(max(1, int(np.count_nonzero(batch[self._mask]))))
                self._positions += batch[self._mask].size

    def changes(self) -> list[Change]:
        """Each has a profile that covers the whole range."""
        config = self._config
        pad = self._padded | {*filter(self._is_paddable, self._sizes)} if self._may_pad else self._padded
        found = [self._sized(self._padded, config.skip_padding), self._sized(pad, config.skip_padding)]
        if self._may_pad and self._is_skippable:
            found.append(self._sized(pad, self._mask))
        distinct = {_described(each): each for each in found if each.sizing != config.sizing}
        distinct = {text: each for text, each in distinct.items() if self._is_possible(each)}
        return [Change("profiles", text, partial(_with_sizing, each)) for text, each in distinct.items()]

    def advice(self) -> Iterator[str]:
        """The flags that were not given, and would pay."""
        if not self._config.skip_padding and self._is_skippable:
            share = 1 - sum(self._tokens) / self._positions
            yield f"{share:.0%} of the positions are padding, which --skip-padding {self._mask} would not compute"
        for name in self._sizes:
            if name not in self._padded and self._usual(name) is None and self._is_paddable(name):
                count = len(set(self._sizes[name]))
                yield f"{name} has {count} sizes, and with --pad {name} a few static profiles would serve them"

    def _is_paddable(self, name: str) -> bool:
        return self._is_possible(self._sized({name}, None, only=name))

    @cached_property
    def _is_skippable(self) -> bool:
        if not self._mask or sum(self._tokens) > (1 - _WORTH_SKIPPING) * self._positions:
            return False
        return self._is_possible(replace(self._config, skip_padding=self._mask))

    def _is_possible(self, config: BuildConfig) -> bool:
        try:
            self._fp32.model.at(config)
        except InputError:
            return False
        return True

    def _sized(self, pad: Collection[str], mask: str | None, only: str | None = None) -> BuildConfig:
        """The config with as many static sizes as are worth having, within the limit on profiles."""
        config = replace(self._config, pad=tuple(sorted({*self._config.pad, *pad})), skip_padding=mask)
        has_tokens = bool(mask) and TOKENS in self._open_axes
        # Where padding is skipped, most of the work goes by the tokens, so they get the sizes.
        for most in range(1 if has_tokens else _MOST_SIZES, -1, -1):
            chosen = {name: self._choices(name, name in pad, most) for name in self._ranges if only in (None, name)}
            axes = {**config.axes, **{name: sizes for name, sizes in chosen.items() if sizes != (self._ranges[name],)}}
            count = int(np.prod([len(sizes) for sizes in axes.values()]))
            if count * (2 if has_tokens else 1) <= _MOST_PROFILES:
                break
        if has_tokens and mask:
            whole = int(np.prod(self._fp32.plain.shapes.profile[mask].max))
            sizes = AxisRange(1, max(self._tokens), whole)
            axes[TOKENS] = _padded_sizes(self._tokens, sizes, min(_MOST_SIZES, _MOST_PROFILES // count - 1))
        return replace(config, axes=axes)

    def _choices(self, name: str, is_padded: bool, most: int) -> AxisRanges:
        whole = self._ranges[name]
        if is_padded:
            return _padded_sizes(self._sizes[name], whole, most)
        usual = self._usual(name)
        return AxisRanges([AxisRange(usual, usual, usual), whole] if usual and most else [whole])

    def _usual(self, name: str) -> int | None:
        """The size that most of the samples have, if there is one."""
        ((size, count),) = Counter(self._sizes[name]).most_common(1)
        return size if 2 * count > len(self._sizes[name]) else None


def _padded_sizes(sizes: Sequence[int], whole: AxisRange, most: int) -> AxisRanges:
    """Up to `most` round sizes that waste least, and then the whole range unless the last of them is its end."""
    unit = 128 if max(sizes) > 1024 else 16 if max(sizes) > 32 else 8 if max(sizes) > 8 else 1
    rounded = np.minimum(-(-np.array(sizes) // unit) * unit, whole.max)

    def work(chosen: Collection[int]) -> int:
        ordered = np.sort([*chosen])
        return int(ordered[np.searchsorted(ordered, rounded)].sum())

    chosen = {int(rounded.max())} if most > 0 else set()
    while 0 < len(chosen) < most:
        more = min((chosen | {size} for size in sorted(set(rounded.tolist()))), key=work)
        if work(more) > (1 - _WORTH_A_SIZE) * work(chosen):
            break
        chosen = more
    static = [AxisRange(size, size, size) for size in sorted(chosen)]
    return AxisRanges(static if whole.max in chosen else [*static, whole])


def _with_sizing(sized: BuildConfig, config: BuildConfig) -> BuildConfig:
    return replace(config, axes=sized.axes, pad=sized.pad, skip_padding=sized.skip_padding)


def _described(config: BuildConfig) -> str:
    words = [f"--axis {name}={sizes}" for name, sizes in config.axes.items() if sizes[0].min == sizes[0].max]
    words += [f"--pad {name}" for name in config.pad]
    return " ".join([*words, f"--skip-padding {config.skip_padding}"] if config.skip_padding else words)
