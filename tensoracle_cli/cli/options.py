"""Options that several commands share, each declared once."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from typer import Argument, Option
from typer.models import ArgumentInfo

from tensoracle_cli.cli.flags import Flags
from tensoracle_cli.cli.output import Output
from tensoracle_cli.errors import InputError
from tensoracle_cli.metrics.row_metrics import ROW_METRICS
from tensoracle_cli.metrics.task_limits import TaskLimits, checked_bound
from tensoracle_cli.samples.options import SampleOptions

if TYPE_CHECKING:
    from tensoracle_cli.ir.precision import AnyPrecision
    from tensoracle_cli.metrics.limits import Limits
    from tensoracle_cli.model.config_file import Setup
    from tensoracle_cli.ship.shipped import Shipped


def _complete_precision(incomplete: str) -> list[str]:
    from tensoracle_cli.quantization.formats import PRECISIONS

    return [name for name in PRECISIONS if name.startswith(incomplete)]


def precision_option(help: str) -> Any:
    return Option("--precision", "-p", metavar="P", help=help, autocompletion=_complete_precision)


def output_option(metavar: str, help: str) -> Any:
    return Option("--output", "-o", metavar=metavar, help=help)


def all_parsed(names: list[str] | None, setup: "Setup | None" = None) -> "list[AnyPrecision]":
    """The precisions that --precision names, or else the one in --config, or else a quantized checkpoint's own."""
    from tensoracle_cli.quantization.formats import parse_precision

    if not names and setup and (own := setup.config.precision or setup.source.own_precision):
        return [own]
    return list(map(parse_precision, names or ()))


MODELS = "hf:NAME, a checkpoint's folder, a .onnx file, or a Python file with a recipe or a module"
_NAMES = "Such as fp16 or int8-fp16, or a recipe's own."
Precision = Annotated[str | None, precision_option(f"{_NAMES} [default: fp32]")]
NeededPrecision = Annotated[str | None, precision_option(f"{_NAMES} [required, unless --config has it]")]
Precisions = Annotated[list[str] | None, precision_option(f"{_NAMES} Repeatable. [default: the usual ones]")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="[NAME=]FILE", help="Input data, such as npy, npz or safetensors. Repeatable."),
]
Samples = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="A .txt, .jsonl, .csv or .tsv file, a folder of pictures, or a folder with a file for each batch.",
    ),
]
Columns = Annotated[
    list[str] | None, Option(metavar="NAME", help="The column of texts, or of pictures' paths. Twice for pairs.")
]
PromptName = Annotated[
    str | None, Option(metavar="NAME", help="Put this prompt of the checkpoint's, such as query, before each text.")
]
TrustCode = Annotated[bool, Option("--trust-code", help="Run the Python file that a folder has as its processor.")]
Annotations = Annotated[
    Path | None,
    Option(
        metavar="PATH", help="The truth for map_drop or miou_drop: a COCO file, or a folder of YOLO's files or masks."
    ),
]
Chat = Annotated[bool, Option("--chat", help="Put each prompt in the chat template, as a user's.")]
Original = Annotated[
    Path | None,
    Option(
        metavar="MODEL",
        help="The model that this one was made from, whose fp32 outputs are the reference. "
        "For a recipe it may be other weights. `self` takes quantized weights as they are.",
    ),
]
Reference = Annotated[
    Path | None, Option(metavar="PATH", help="The model's own outputs, as the reference: a file for each sample.")
]
Queries = Annotated[
    Path | None, Option(metavar="FILE", help="The queries for recall_agreement. [default: each sample in turn]")
]
Baseline = Annotated[Path | None, Option(metavar="JSON", help="An earlier --json result, on the same data.")]
MaxRegression = Annotated[
    float | None, Option(metavar="SHARE", help="How much worse than --baseline may pass. [default: 0.1]")
]
Device = Annotated[Literal["auto", "gpu", "cpu"], Option(help="cpu is the oracle. gpu never falls back to it.")]
Oracle = Annotated[
    Literal["auto", "cpu", "gpu"],
    Option(help="Where the oracle and fitting compute. gpu needs the extra [cupy], and never falls back."),
]
Rounding = Annotated[
    Literal["fused", "strict"],
    Option(help="Where the oracle rounds: where a narrow value must exist, or after every layer."),
]
Triton = Annotated[Path | None, Option(metavar="DIR", help="Write a Triton model repository there.")]
TimeLimit = Annotated[
    str | None, Option(metavar="TIME", help="Stop the search then, such as at 10m, and keep its best.")
]
JUnit = Annotated[Path | None, Option("--junit", metavar="FILE", help="Also write a JUnit XML report.")]
Markdown = Annotated[Path | None, Option("--markdown", metavar="FILE", help="Also write a Markdown report.")]
Html = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Also write a self-contained HTML report with plots.")
]


def _pairs(flag: str, texts: list[str] | None, split: Callable[[str, str], tuple[str, str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, equals, value in (split(text, "=") for text in texts or ()):
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {name + equals + value!r}")
        if found.setdefault(name, value) != value:
            raise InputError(f"{flag} gives {name!r} twice")
    return found


def _setup(
    recipe: Annotated[Path, Argument(metavar="MODEL", help=f"{MODELS}.")],
    weights: Annotated[
        list[Path] | None,
        Argument(metavar="WEIGHTS", help="A safetensors file, shard index or folder; then files of scales."),
    ] = None,
    config_file: Annotated[
        Path | None,
        Option("--config", metavar="TOML", help="These options in a file, as `optimize` writes. A flag wins over it."),
    ] = None,
    task: Annotated[
        str | None, Option(metavar="NAME", help="A checkpoint's head, such as feature-extraction. [default: its own]")
    ] = None,
    axis: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=RANGE",
            help="An axis's sizes in every input that has it: MIN:OPT:MAX, or 32,64 for a profile each. Repeatable.",
        ),
    ] = None,
    profile: Annotated[
        list[str] | None,
        Option(metavar="NAME=SIZE,...", help="One profile, such as batch=512,sequence=32. Repeatable."),
    ] = None,
    pad: Annotated[
        list[str] | None, Option(metavar="AXIS", help="Fill this axis with zeros up to a profile's size. Repeatable.")
    ] = None,
    skip_padding: Annotated[
        str | None,
        Option(metavar="MASK", help="Run row-wise layers only where this input is not 0. It adds the axis `tokens`."),
    ] = None,
    frame: Annotated[
        str | None,
        Option(metavar="WxH", help="Take uint8 frames of this size, and resize and normalize them in the plan."),
    ] = None,
    frame_processor: Annotated[
        Path | None,
        Option(metavar="DIR", help="The image processor that --frame follows. [default: --processor, or its own]"),
    ] = None,
    generate: Annotated[bool, Option("--generate", help="A language model as one step, with a KV cache.")] = False,
    context: Annotated[
        int | None, Option(min=2, metavar="N", help="Positions in the KV cache. [default: the model's, up to 1024]")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=SHAPE", help="An input's shape, by name or glob: 1x16, or MIN:OPT:MAX. Repeatable."),
    ] = None,
    values: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=RANGE",
            help="The values of an input that decides a shape or a branch: 16, or MIN:OPT:MAX. Repeatable.",
        ),
    ] = None,
    setting: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A keyword argument for graph or module. Repeatable."),
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="GLOB[=P]", help="Keep these layers in fp32, or in P. Repeatable.")
    ] = None,
    policy: Annotated[Path | None, Option(metavar="TOML", help="A file of layers to keep, as `tune` writes.")] = None,
    accumulate: Annotated[
        Literal["fp32", "fp16"] | None,
        Option(help="What fp16 matmuls sum in. fp16 is a little faster, and errs twice as much. [default: fp32]"),
    ] = None,
    lowering: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="How to write a part of the graph. `inspect` lists them. Repeatable."),
    ] = None,
    sm: Annotated[
        list[str] | None,
        Option("--sm", metavar="SM", help="A GPU to build for, such as 89 or h100. Repeatable. [default: this one]"),
    ] = None,
    library: Annotated[
        Literal["tensorrt", "tensorrt-rtx"] | None, Option(help="Which TensorRT library to use.")
    ] = None,
    allow_untested_sm: Annotated[
        bool, Option("--allow-untested-sm", help="Try an SM that the support table does not list.")
    ] = False,
    plugin: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A library of plugins, for TensorRT 11. Repeatable.")
    ] = None,
) -> "Setup":
    given = locals() | {"set": setting}

    from tensoracle_cli.model.config import BuildConfig
    from tensoracle_cli.model.config_file import FIELDS, Setup, load_config, with_entries
    from tensoracle_cli.runtime.folder import require_whole_around
    from tensoracle_cli.sources.source import Source

    source = Source(recipe, tuple(weights or ()))
    for path in filter(None, (recipe, *source.weights, config_file, policy)):
        require_whole_around(path)
    source, config = load_config(config_file, source) if config_file else (source, BuildConfig())
    entries = {key: given[key] for key in FIELDS if given.get(key)}
    for key in (key for key in entries if FIELDS[key].kind is dict):
        entries[key] = _pairs(f"--{key}", entries[key], str.partition if key == "set" else str.rpartition)
    if "shape" in entries or any(name in each for name in entries.get("axis") or () for each in config.profiles):
        config = config.without_profiles()
    if globs := entries.get("shape"):
        # A flag wins over the file, although an axis would win over a shape, and an exact name over a glob.
        unmatched = {name: it for name, it in config.shapes.items() if not any(fnmatchcase(name, g) for g in globs)}
        config = replace(config, axes={}, default_axes={**config.default_axes, **config.axes}, shapes=unmatched)
    return with_entries(Setup(source, config), entries)


class ModelArgument(NamedTuple):
    """MODEL, for a command that also takes a plan or a folder of `optimize`'s. Those need no setup, nor its imports."""

    path: Path
    setup: Callable[[], "Setup"]

    def shipped(self, flags: Flags, *taken: str) -> "Shipped | None":
        """Give the plan or the folder, if it is one. Of the options of a build, it has a use only for `taken`."""
        from tensoracle_cli.runtime.plan_files import looks_like_plan

        if (self.path / "config.json").is_file() or not looks_like_plan(self.path):
            return None
        from tensoracle_cli.ship.shipped import Shipped

        of_a_build = {"--precision", *flags_of("setup")} - {"MODEL", *taken}
        flags.refuse(of_a_build, f"on {self.path}, as a plan is already built")
        given: Any = flags.given
        return Shipped(self.path, given.get("--precision"), given.get("--library"), tuple(given.get("--plugin", ())))


def _data(
    inputs: Inputs = None,
    samples: Samples = None,
    column: Columns = None,
    label: Annotated[str | None, Option(metavar="NAME", help="The column or array of labels.")] = None,
    group: Annotated[str | None, Option(metavar="NAME", help="Rows with one value here are one sample.")] = None,
    processor: Annotated[
        str | None,
        Option(
            metavar="NAME|DIR|FILE.py",
            help="The tokenizer or image processor, or your own file with encode(item). [default: the model's own]",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="Texts or pictures a batch. [default: 8]")
    ] = None,
    max_length: Annotated[
        int | None, Option(min=1, metavar="N", help="Tokens that a text keeps. [default: the model's, up to 512]")
    ] = None,
    prompt_name: PromptName = None,
    trust_code: TrustCode = False,
) -> SampleOptions:
    return SampleOptions(
        inputs or (), samples, column or (), label, group, processor, batch_size, max_length, prompt_name, trust_code
    )


def _metrics(
    minimum: Annotated[
        list[str] | None,
        Option(
            "--min",
            metavar="NAME=V",
            help="A floor on map_agreement, recall_agreement, rank_agreement, psnr or a --metric. Repeatable.",
        ),
    ] = None,
    maximum: Annotated[
        list[str] | None,
        Option(
            "--max",
            metavar="NAME=V",
            help="A ceiling on accuracy_drop, map_drop, miou_drop, perplexity_ratio or a --metric. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:FUNCTION", help="Your own metric, of (candidate, reference, sample). Repeatable."),
    ] = None,
) -> TaskLimits:
    bounds = {}
    for side, texts in (("min", minimum), ("max", maximum)):
        for name, text in _pairs(f"--{side}", texts, str.partition).items():
            bounds[side, name] = checked_bound(f"--{side} {name}", text)
    return TaskLimits(flags=bounds, function_flags=metric or ())


def _limits(
    atol: Annotated[float | None, Option(metavar="A", help="An element is outside when |c - r| > A + R |r|.")] = None,
    rtol: Annotated[float | None, Option(metavar="R", help="See --atol. A tolerance not given is 0.")] = None,
    max_rel_l2: Annotated[float | None, Option(metavar="X", help="The largest relative L2 error that passes.")] = None,
    min_cosine: Annotated[float | None, Option(metavar="C", help="The smallest cosine similarity that passes.")] = None,
    mask: Annotated[
        str | None,
        Option(metavar="NAME", help="Leave out the positions where this input is 0. For compare, [NAME=]FILE."),
    ] = None,
    class_axis: Annotated[
        int | None, Option(metavar="N", help="The axis of the classes, such as 1 in a map. [default: the last]")
    ] = None,
    per_sample: Annotated[bool, Option("--per-sample", help="Each sample must meet the limits alone.")] = False,
    allow_inf: Annotated[bool, Option("--allow-inf", help="Equal infinities in the same places agree.")] = False,
    allow_empty: Annotated[bool, Option("--allow-empty", help="Empty arrays of one shape agree.")] = False,
    limits_file: Annotated[
        Path | None, Option("--limits", metavar="TOML", help="Limits by precision and output. A flag wins over it.")
    ] = None,
    **row_limits: float | None,
) -> "Limits":
    from tensoracle_cli.metrics.limits import Limit, load_limits

    bounds = {"atol": atol, "rtol": rtol, "max_rel_l2": max_rel_l2, "min_cosine": min_cosine, **row_limits}
    switches = {"per_sample": per_sample, "allow_inf": allow_inf, "allow_empty": allow_empty}
    options = {"mask": mask, "class_axis": class_axis} | {name: is_on or None for name, is_on in switches.items()}
    return load_limits(limits_file, Limit.of(bounds | options))


def parameters_of(make: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A group's parameters, where `**row_limits` stands for an option for each row metric."""
    found = dict(inspect.signature(make).parameters)
    if found.pop("row_limits", None) is None:
        return found
    for metric in ROW_METRICS:
        option = Annotated[float | None, Option(metavar="X", help=metric.help)]
        found[metric.limit] = inspect.Parameter(
            metric.limit, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option
        )
    return found


def _out(
    as_json: Annotated[bool, Option("--json", help="Print one JSON value and nothing else.")] = False,
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error, and details of the work.")] = False,
) -> Output:
    return Output(as_json, debug)


GROUPS: dict[str, Callable[..., Any]] = {
    "out": _out,
    "setup": _setup,
    "model": wraps(_setup)(lambda **given: ModelArgument(given["recipe"], partial(_setup, **given))),
    "data": _data,
    "limits": _limits,
    "metrics": _metrics,
}


def flag_of(parameter: inspect.Parameter) -> str:
    """An option's long flag, or an argument's name in the help."""
    about = parameter.annotation.__metadata__[0]
    declared = about.metavar if isinstance(about, ArgumentInfo) else about.default
    return declared if isinstance(declared, str) else f"--{parameter.name.replace('_', '-')}"


def flags_of(group: str) -> set[str]:
    return set(map(flag_of, parameters_of(GROUPS[group]).values()))
