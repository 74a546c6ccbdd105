"""`bench FOLDER`: the speed of the whole job, from items to answers, and where its time goes."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.errors import InputError
from tensoracle_cli.evaluation.job_timing import Job, JobTimes
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.runtime.engines import Engine, running
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.ship.opening import open_pipeline
from tensoracle_cli.ship.shipped import Shipped, open_items


class TimedJob(NamedTuple):
    folder: Path
    gpu: str
    precision: str | None
    noun: str
    times: JobTimes


def bench_folder(shipped: Shipped, data: SampleOptions, listener: Listener) -> TimedJob:
    if data.path is None:
        raise InputError("bench times a folder on your own texts or pictures", hint="Name them with --samples.")
    _, engine = shipped.open("gpu")
    assert isinstance(engine, Engine)
    with open_pipeline(shipped.path, "gpu", engine, trust_code=data.trust_code) as pipeline, running(engine.precision):
        if engine.serving.context:
            raise InputError(f"{shipped.path} generates", hint="`generate FOLDER --json` gives its tokens a second.")
        processor = pipeline.task.processor
        items = [each.item for each in islice(open_items(data, processor, listener), processor.window)]
        engine.warm_up()
        times = Job(pipeline.task, items, data.prompt_name).times(engine)
        return TimedJob(shipped.path, engine.loaded.gpu.name, engine.precision, processor.noun, times)
