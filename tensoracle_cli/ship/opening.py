"""Opening a folder of `optimize`'s, or a plan, as a pipeline. On a GPU this imports nothing that reads a model."""

import os
from contextlib import suppress
from pathlib import Path

from tensoracle_cli.errors import InputError, TensoracleError, UnsupportedError
from tensoracle_cli.hub.extras import require_extra
from tensoracle_cli.hub.file_names import OWN_TOKENIZER, YOLO
from tensoracle_cli.runtime import folder as folders
from tensoracle_cli.runtime import plan_files
from tensoracle_cli.runtime.engines import Engine
from tensoracle_cli.runtime.pipeline import Pipeline
from tensoracle_cli.runtime.program import Program
from tensoracle_cli.tasks.opening import open_task, users_file
from tensoracle_cli.tasks.prompts import PromptEncoder
from tensoracle_cli.tasks.task import Task

_KEPT_SHAPES = 32  # In each range. Each has a context, which takes some of the GPU's memory.


def open_program(
    path: Path, device: str, rounding: str = "fused", library: str | None = None, plugins: tuple[Path, ...] = ()
) -> Program:
    """`device` is "gpu" for the plan, or "cpu" for the oracle on the folder's ONNX file."""
    folders.require_whole_around(path)
    if device == "cpu" and path.is_dir():
        from tensoracle_cli.ship.folder_model import folder_variant

        return folder_variant(path).oracle_program(rounding, keeps_weights=True)
    plan = plan_files.read_plan(path)
    if device == "cpu":
        hint = "Give it the recipe, the ONNX file, or the folder that `optimize` wrote."
        raise UnsupportedError("the oracle cannot run a plan", hint=hint)
    target = plan_files.target_for(plan, library, plugins)
    engine = Engine(plan.content, target, plan.manifest, kept_shapes=_KEPT_SHAPES)
    if path.is_dir():
        engine.loaded.use_shipped_kernels(path / name for name in folders.kernel_files(path))
    _ = engine.runner  # A plan that cannot be loaded fails here, and not at the first call.
    return engine


def open_pipeline(path: Path, device: str, program: Program | None = None, *, trust_code: bool = False) -> Pipeline:
    """`program` is the folder's own, where the caller has opened it."""
    folder = path if path.is_dir() else path.parent
    record_digest = folders.record_digest(folder)
    program = program or open_program(path, device)
    serving = program.serving

    def processor_folder() -> Path:
        if not users_file(folder / folders.PROCESSOR):
            require_extra("samples", "preparing texts or pictures")
        folders.require_whole(folder)  # It may have changed since the plan was loaded.
        if folders.record_digest(folder) != record_digest:
            raise InputError(f"{folder} has been written again since it was loaded", hint="Load it again.")
        if not (folder / folders.PROCESSOR).is_dir():
            raise InputError(
                f"{folder} has no folder {folders.PROCESSOR}",
                hint="`optimize` writes one for a model that has a processor. Or copy its files there.",
            )
        return folder / folders.PROCESSOR

    def task() -> Task:
        return open_task(processor_folder(), serving, trust_code=trust_code)

    return Pipeline(program, task, lambda: PromptEncoder(processor_folder()))


def load(path: str | os.PathLike[str], *, device: str = "gpu", trust_code: bool = False) -> Pipeline:
    """Open a folder that `optimize` wrote, or a plan. `device="cpu"` is the oracle, and is never a fallback.

    `trust_code` lets the folder's own processor.py run.
    """
    if device not in ("gpu", "cpu"):
        raise InputError(f'device is "gpu" or "cpu", not {device!r}', hint="CUDA_VISIBLE_DEVICES chooses among GPUs.")
    pipeline = open_pipeline(Path(path).absolute(), device, trust_code=trust_code)
    get_ready(pipeline, Path(path))
    return pipeline


def get_ready(pipeline: Pipeline, folder: Path) -> None:
    """Do now what the first call would wait for. A fault in the processor is left for a call that needs it."""
    if isinstance(pipeline.program, Engine):
        pipeline.program.warm_up()
    if any((folder / folders.PROCESSOR / name).is_file() for name in (OWN_TOKENIZER, YOLO)):
        with suppress(TensoracleError):
            _ = pipeline.predictor
