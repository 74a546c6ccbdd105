"""Detectors: from a YOLO file and pictures to boxes, and the gate on mAP."""

import contextlib
import io
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from helpers.checkpoints import needs_hub
from helpers.detectors import detector_folder, write_detector, write_pictures
from tensoracle_cli import InputError, load
from tensoracle_cli.arrays import Stack
from tensoracle_cli.engine.profiles import padded_inputs
from tensoracle_cli.evaluation.job_timing import Goal, Job
from tensoracle_cli.ir.tails import split_off_tail, tail_from_json, tail_to_json
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.runtime import batching
from tensoracle_cli.ship.folder_model import folder_variant
from tensoracle_cli.tasks.boxes import class_step

GATE = ("check", "yolo.onnx", "--samples", "pictures", "-p", "fp16", "--max", "map_drop=0.02", "--json")


def pictures():
    return sorted(Path("pictures").glob("*.png"))


def require_found(answers, truths, pixels=9):
    for answer, truth in zip(answers, truths, strict=True):
        assert list(answer["scores"]) == sorted(answer["scores"], reverse=True)
        for label, box in truth:
            near = np.abs(answer["boxes"] - box).max(1) < pixels
            assert label in answer["labels"][near]
        assert set(answer["labels"]) == {label for label, _ in truth}


def metric(result, name="map_drop"):
    return next(iter(result.json["precisions"].values()))["metrics"][name]


@pytest.mark.parametrize(("ending", "batch"), [("raw", "batch"), ("raw", 5), ("nms", 1)])
def test_predict_gives_boxes_in_each_pictures_own_pixels_whatever_its_form(cli, ending, batch):
    truths = write_pictures()
    result = detector_folder(cli, model=write_detector(ending=ending, batch=batch))
    cli(*shlex.split(result["gate"])[1:])
    forms = (str, Path.read_bytes, Image.open, lambda path: np.asarray(Image.open(path)))
    with load("best", device="cpu") as model:
        require_found(model.predict([forms[at % 4](path) for at, path in enumerate(pictures())]), truths)
        assert [each["boxes"].shape for each in model.predict(pictures()[:2], confidence=1)] == [(0, 4)] * 2
        with pytest.raises(InputError, match="from 0 to 1"):
            model.predict(pictures(), confidence=25)
    cli("predict", "best", "--samples", "pictures", "--confidence", 0.5, "--device", "cpu", "-o", "boxes.jsonl")
    assert json.loads(Path("boxes.jsonl").read_text().splitlines()[1]).keys() == {"boxes", "scores", "labels"}


def test_map_is_that_of_pycocotools_with_crowds_and_pictures_of_nothing(cli):
    write_pictures()
    coco = json.loads(Path("instances.json").read_text())
    coco["annotations"][3]["iscrowd"] = 1
    Path("instances.json").write_text(json.dumps(coco))
    detector_folder(cli)
    with load("best", device="cpu") as model:
        answers = model.predict(pictures(), confidence=0.001)
    found = [
        {"image_id": at, "category_id": 10 - 3 * int(label), "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for at, answer in enumerate(answers)
        for box, score, label in zip(answer["boxes"].astype(float), answer["scores"], answer["labels"], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO("instances.json")
        evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
    drop = metric(cli(*GATE, "--annotations", "instances.json", "--batch-size", 2))
    assert 0.3 < drop["reference"] - drop["value"] == pytest.approx(evaluation.stats[0], abs=1e-3)


def test_annotations_as_people_have_them_give_the_same_figure(cli):
    write_pictures()
    write_detector()
    clean = metric(cli(*GATE, "--annotations", "instances.json"))["reference"]
    coco = json.loads(Path("instances.json").read_text())
    for each in coco["images"]:
        each["file_name"] = f"C:\\data\\{each['file_name'].upper()}"
    coco["categories"] = [{**each, "name": each["name"].title().replace(" ", "_")} for each in coco["categories"]]
    coco["categories"].append({"id": 0, "name": "shapes"})
    Path("other.json").write_text(json.dumps(coco), "utf-8-sig")
    Path("labels/p00.txt").unlink()
    Path("labels/p01.txt").rename("labels/P01.TXT")
    Path("labels/p02.txt").write_bytes(
        b"\xef\xbb\xbf" + Path("labels/p02.txt").read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    for given in ("other.json", "labels"):
        assert metric(cli(*GATE, "--annotations", given))["reference"] == pytest.approx(clean, abs=1e-4)
    Path("twice.csv").write_text("\n".join(["path", *map(str, pictures() + pictures()[1:5])]))
    twice = cli("check", "yolo.onnx", "--samples", "twice.csv", *GATE[4:], "--annotations", "labels")
    assert metric(twice)["reference"] == pytest.approx(clean, abs=1e-4)


def test_classes_that_are_not_the_models_are_refused_or_matched_by_name(cli):
    write_pictures()
    write_detector()
    clean = metric(cli(*GATE, "--annotations", "labels"))["reference"]
    for file in Path("labels").iterdir():
        file.write_text("".join(f"{(int(line[0]) + 1) % 3}{line[1:]}\n" for line in file.read_text().splitlines()))
    assert "0 as 2, 1 as 0" in cli(*GATE, "--annotations", "labels", code=2).out
    Path("labels/classes.txt").write_text("blue square\nred square\ngreen square\n")
    assert metric(cli(*GATE, "--annotations", "labels"))["reference"] == clean
    Path("labels/p01.txt").write_text("0 64 48 32 32")
    assert "shares of the picture" in cli(*GATE, "--annotations", "labels", code=2).out
    text = Path("instances.json").read_text()
    for old, new, said in (
        ("red square", "cat", "classes that the model lacks: 'cat'"),
        ("p03.png", "q.png", "does not list these pictures: p03.png"),
        ('"width": 48', '"width": 96', "is 48x64"),
        ("bbox", "box", "not a file of COCO's form"),
    ):
        Path("instances.json").write_text(text.replace(old, new))
        assert said in cli(*GATE, "--annotations", "instances.json", code=2).out
    assert "needs --annotations" in cli(*GATE, code=2).out


@pytest.mark.parametrize("spoiled", ["anchors", "head_bias", "to_colours"])
def test_a_detector_with_moved_boxes_lost_scores_or_swapped_classes_fails_and_is_drawn(cli, spoiled):
    write_pictures()
    model = onnx.load(write_detector("original.onnx"))
    tensor = next(each for each in model.graph.initializer if each.name == spoiled)
    values = onnx.numpy_helper.to_array(tensor)
    changed = {"anchors": values + 3, "head_bias": values * 4, "to_colours": np.flip(values, 1 % values.ndim)}[spoiled]
    tensor.CopyFrom(onnx.numpy_helper.from_array(changed, spoiled))
    onnx.save(model, "yolo.onnx")
    line = ("check", "yolo.onnx", "--original", "original.onnx", "--samples", "pictures", "-p", "fp32")
    cli(*line, "--max", "map_drop=0.02", "--annotations", "labels", code=1)
    cli(*line, "--min", "map_agreement=0.95", "--html", "report.html", code=1)
    assert Path("report.html").read_text().count('<img src="data:image/jpeg') == 8


def test_int8_leaves_the_decoding_wide_and_explain_goes_by_the_metric(cli):
    write_pictures()
    write_detector()
    assert "map_agreement" in cli("optimize", "yolo.onnx", "--samples", "pictures", "-o", "best", code=2).err
    cli("calibrate", "yolo.onnx", "--samples", "pictures", "-p", "int8", "-o", "scales.safetensors")
    model = ("yolo.onnx", "scales.safetensors", "-p", "int8-fp16")
    layers = {each["name"]: each["precision"] for each in cli("inspect", *model, "--json").json["layers"]}
    assert [layers[f"node_of_{name}"] for name in ("sums", "boxes", "raw")] == ["int8-fp16", "fp32", "fp32"]
    found = cli("explain", *model, "--samples", "pictures", "--annotations", "labels", "--json").json["by_metric"]
    assert found["name"] == "map_drop" and "node_of_sums" in found["with_layer_kept"]


def test_another_task_of_yolos_gives_its_arrays_and_says_so(cli):
    write_pictures(4)
    result = cli("run", write_detector(task="pose"), "--samples", "pictures", "--device", "cpu", "-o", "out")
    assert "its answers are its arrays" in result.err


def test_a_plan_for_frames_is_judged_against_the_real_processor(cli):
    truths = write_pictures(sizes=[(160, 120), (160, 120), (96, 96)])
    result = detector_folder(cli, "--frame", "160x120")
    assert "with its real processor" in cli(*shlex.split(result["gate"])[1:]).out
    assert cli("build", "yolo.onnx", "--config", "best/config.toml", "--json").json["cache"] == "hit"
    with load("best", device="cpu") as model:
        assert (model.io.inputs["frames"].dtype, list(model.io.outputs)) == ("uint8", ["candidates"])
        answers = model.predict(pictures())
    kept = [at for at in range(len(truths)) if at % 3 < 2]  # The others' squares are too small once on a frame.
    require_found([answers[at] for at in kept], [truths[at] for at in kept])


def test_a_frames_boxes_keep_their_places_so_a_limit_on_the_tensor_means_something(cli):
    write_pictures(sizes=[(160, 120)])
    gate = ("check", write_detector(), "--frame", "160x120", "--samples", "pictures", "-p", "fp32", "-p", "fp16")
    cli(*gate, "--max-rel-l2", 0.005)
    cli(*gate, "--max-rel-l2", 1e-6, code=1)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_plan_for_frames_loses_no_box_and_rounds_no_class(cli, precision):
    """Each of 1,600 cells has a box of its own, which is of a class that a narrow float cannot count to."""
    classes, side = 2051, 40
    rows, columns = np.indices((side, side)).reshape(2, -1)
    raw = np.zeros((1, 4 + classes, side**2), np.float32)
    raw[0, :4] = [columns + 0.5, rows + 0.5, *np.ones((2, side**2))]
    raw[0, -2] = 0.5
    body = "grey = ReduceMean <axes = [1]> (images)\nflat = Reshape(grey, shape)\nlittle = Mul(flat, tiny)"
    text = f"g (float[n, 3, 40, 40] images) => (float[n, 2055, 1600] output0) {{ {body}\noutput0 = Add(little, raw) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    constants = {"raw": raw, "shape": np.array([0, 1, -1]), "tiny": np.float32(0.01)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(it, name) for name, it in constants.items())
    about = {"task": "detect", "stride": 1, "imgsz": [side, side], "names": {at: str(at) for at in range(classes)}}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in about.items()})
    onnx.save(model, "many.onnx")
    np.savez("frame.npz", frames=np.zeros((1, side, side, 3), np.uint8))
    cli(
        "run",
        "many.onnx",
        "--frame",
        "40x40",
        "-p",
        precision,
        "--input",
        "frame.npz",
        "--device",
        "cpu",
        "-o",
        "o.npz",
    )
    (candidates,) = np.load("o.npz")["candidates"]
    np.testing.assert_array_equal(candidates[:4], raw[0, :4])
    np.testing.assert_array_equal(candidates[5] / class_step(classes), 2049)


def test_the_halves_of_a_model_that_ends_in_nms_give_what_the_whole_does(cli):
    write_pictures()
    detector_folder(cli, model=write_detector(ending="nms", batch=1))
    graph = folder_variant(Path("best")).graph
    head, tail = split_off_tail(graph)
    with load("best", device="cpu") as model:
        batch = model.prepare(pictures()[1:2])
    found = Oracle(tail_from_json(tail_to_json(tail))).run(Oracle(head).run(batch))
    np.testing.assert_equal(found, Oracle(graph).run(batch))
    assert found["output0"][0, 0, 4] > 0.25


@needs_hub
def test_a_detector_whose_code_fixes_the_batch_gives_the_boxes_of_transformers(cli):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "out_indices": [2, 3]}
    widths = dict.fromkeys(("encoder_hidden_dim", "d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16)
    counts = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_feature_levels": 2, "decoder_layers": 1}
    channels = {"encoder_in_channels": [8, 16], "decoder_in_channels": [16, 16], "feat_strides": [8, 16]}
    backbone = transformers.RTDetrResNetConfig(layer_type="basic", **sizes)
    config = transformers.RTDetrConfig(
        backbone_config=backbone, encode_proj_layers=[1], num_queries=6, num_labels=3, **widths, **counts, **channels
    )
    detector = transformers.RTDetrForObjectDetection(config).eval()
    for weights in detector.parameters():
        weights.data += 0.2 * torch.randn_like(weights)
    detector.save_pretrained("detr")
    settings = {"image_processor_type": "RTDetrImageProcessor", "size": {"height": 64, "width": 64}}
    Path("detr/preprocessor_config.json").write_text(json.dumps(settings))
    write_pictures(3)
    cli("optimize", "detr", "--samples", "pictures", "--max-rel-l2", 1e-7, "-p", "fp32", "-o", "best")
    processor = transformers.AutoImageProcessor.from_pretrained("detr", backend="pil")
    with load("best", device="cpu") as model, torch.no_grad():
        for ours, picture in zip(model.predict(pictures(), confidence=0), map(Image.open, pictures()), strict=True):
            outputs = detector(**processor(picture, return_tensors="pt"))
            (theirs,) = processor.post_process_object_detection(outputs, 0, [picture.size[::-1]])
            for name, values in ours.items():
                np.testing.assert_allclose(values, theirs[name], atol=0.02)


def test_the_whole_job_on_frames_can_be_timed(cli):
    write_pictures(sizes=[(160, 120)])
    detector_folder(cli, "--frame", "160x120")
    with load("best", device="cpu") as model:
        job = Job(model.task, pictures(), None)
        traffic = job.traffic(model.program.serving, Goal.THROUGHPUT)
        assert traffic.batches[0]["frames"].shape[1:] == (120, 160, 3)
        assert job.host_ms(model.program, Goal.LATENCY) > 0


def test_a_batch_of_pictures_reaches_the_program_without_a_copy(cli):
    write_pictures()
    detector_folder(cli)
    with load("best", device="cpu") as model:
        processor = model.task.processor
        (encoded,) = processor.encode(sorted(Path("pictures").iterdir())[:5], str)
        for batch in batching.sorted_batches(model.program.serving, processor, encoded):
            (sent,) = batching.collated(batch, encoded, processor, model.io).values()
            (conformed,) = model.program.serving.conformed({"images": sent}).values()
            assert list(map(id, conformed.rows)) == [id(encoded.arrays["images"].rows[at]) for at in batch.items]


def test_one_picture_that_pillow_has_yet_to_read_may_be_given_many_times(cli):
    write_pictures()
    detector_folder(cli)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(900, 900, 3), dtype=np.uint8)).save("large.png")
    with load("best", device="cpu") as model, Image.open("large.png") as unread:
        np.testing.assert_equal(
            model.predict([unread] * 8, confidence=0), model.predict(["large.png"] * 8, confidence=0)
        )


def test_pictures_that_were_not_copied_are_still_padded_on_their_other_axes():
    rows = [np.ones((2, 3), np.float32)] * 2
    (short,) = padded_inputs({"x": Stack(rows)}, None, {"x": (4, 2, 3)}).values()
    (wider,) = padded_inputs({"x": Stack(rows)}, None, {"x": (4, 2, 5)}).values()
    assert short.rows is rows
    np.testing.assert_array_equal(wider, np.pad(rows, ((0, 2), (0, 0), (0, 2))))


def test_a_file_whose_nms_was_cut_off_is_decoded_as_raw_whatever_its_metadata_says(cli):
    truths = write_pictures()
    model = onnx.load(write_detector())
    model.metadata_props.add(key="args", value="{'nms': True}")
    onnx.save(model, "cut.onnx")
    answers = []
    for file in ("cut.onnx", "yolo.onnx"):
        detector_folder(cli, model=file)
        with load("best", device="cpu") as loaded:
            answers.append(loaded.predict(pictures()))
    require_found(answers[0], truths)
    np.testing.assert_equal(*answers)
