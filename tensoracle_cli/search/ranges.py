"""The ranges of sizes that `optimize`'s plan serves. They go in its config, so other samples leave them be."""

from dataclasses import replace

from tensoracle_cli.declaration import AxisRange, AxisRanges
from tensoracle_cli.ir import steps
from tensoracle_cli.ir.skipping import TOKENS
from tensoracle_cli.model import shapes
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.samples.samples import Samples


def with_explicit_ranges(plain: Variant, samples: Samples, *, on_gpu: bool) -> tuple[BuildConfig, dict[str, AxisRange]]:
    """The config with a range for every dynamic axis, and those of the ranges that came from the samples alone.

    A default range is tuned for the largest sample. On a GPU the samples' range takes the place of a recipe's own.
    """
    graph = plain.definition.graph
    config = plain.config
    if plain.shapes.context:
        batch = plain.shapes.choices[steps.IDS, 0]
        return replace(config, axes={steps.BATCH: batch}, default_axes={}, context=plain.shapes.context), {}
    spanning = {shapes.FROM_DATA, shapes.FROM_DECLARATION} if on_gpu else {shapes.FROM_DATA}
    whole_shapes = dict(config.shapes)
    defaults = {}
    from_samples = {}
    for place in shapes.dynamic_places(graph):
        input_name, at = place
        name = shapes.axis_name(graph, place)
        giver = plain.shapes.givers[place]
        if giver not in (*spanning, shapes.FROM_DEFAULT, shapes.FROM_EXAMPLE):
            continue
        span = samples.span(input_name, graph.io.inputs)
        sizes = plain.shapes.ranges[place]
        if giver in spanning:
            whole_shapes[input_name] = span
            from_samples[name] = AxisRange.of(span, at)
            continue
        defaults[name] = sizes._replace(opt=min(max(span.opt[at], sizes.min), sizes.max))
        traced = plain.definition.traced_axes.get(name)
        if traced and not traced.is_usual and (sizes.min, sizes.max) == (span.min[at], span.max[at]):
            from_samples[name] = defaults[name]
    # An axis would win over the --shape of another input that has it, so it takes that shape's sizes.
    for place, giver in plain.shapes.givers.items():
        if giver == shapes.FROM_SHAPE and (name := shapes.axis_name(graph, place)) in defaults:
            defaults[name] = plain.shapes.ranges[place]
            from_samples.pop(name, None)
    axes = {name: AxisRanges([sizes]) for name, sizes in defaults.items()}
    axes |= {
        name: sizes
        for name, sizes in config.default_axes.items()
        if name == TOKENS or (len(sizes) > 1 and name in axes)
    }
    return replace(config, shapes=whole_shapes, axes={**axes, **config.axes}, default_axes={}), from_samples


def open_axes(plain: Variant) -> set[str]:
    """The axes whose sizes the user has left to the search."""
    graph = plain.definition.graph
    if graph.is_step:
        return set()
    given = {*plain.config.axes, *(name for name, sizes in plain.config.default_axes.items() if len(sizes) > 1)}
    places = shapes.dynamic_places(graph)
    given |= {
        shapes.axis_name(graph, at) for at in places if plain.shapes.givers[at] in (shapes.FROM_AXIS, shapes.FROM_SHAPE)
    }
    return {TOKENS, *(shapes.axis_name(graph, place) for place in places)} - given


def axis_ranges(variant: Variant) -> dict[str, AxisRanges]:
    """The sizes that a plan serves on each dynamic axis, with any padding."""
    graph = variant.definition.graph
    found = {}
    for place in shapes.dynamic_places(graph):
        sizes = variant.shapes.choices[place]
        if place in variant.shapes.padded:
            sizes = AxisRanges([sizes.span._replace(min=1)])
        found[shapes.axis_name(graph, place)] = sizes
    if tokens := variant.shapes.tokens:
        found[TOKENS] = AxisRanges([tokens.span._replace(min=1)])
    return found
