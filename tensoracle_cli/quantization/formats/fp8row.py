"""fp8row: fp8, scaled as int8row is."""

from dataclasses import replace

from tensoracle_cli.quantization.formats import fp8, int8row

FORMAT = replace(
    int8row.FORMAT, name="fp8row", scales_of="fp8", codes=fp8.FORMAT.codes, first_sm=fp8.FORMAT.first_sm, smooths=False
)
