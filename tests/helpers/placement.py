"""What became of a network's layers at a precision."""

DENSE = 'model.output("y", layers.linear(model.input("x", "float32", (4, {})), "fc"))'


def placed(cli, *arguments):
    return {layer["name"]: layer for layer in cli("inspect", *arguments, "--json").json["layers"]}


def row_of(cli, *arguments, code=0):
    (row,) = cli("check", *arguments, "--json", code=code).json["precisions"].values()
    return row


def error_of(cli, *arguments):
    return row_of(cli, *arguments)["predicted"]["y"]["relative_l2_error"]


def calibrated(cli, source, data):
    cli("calibrate", *source, *data, "-o", "scales.safetensors")
    return *source, "scales.safetensors"
