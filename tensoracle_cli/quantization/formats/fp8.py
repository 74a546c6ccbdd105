"""fp8 (E4M3): scaled as int8 is."""

from dataclasses import replace

from tensoracle_cli.quantization.formats import int8

FORMAT = replace(int8.FORMAT, name="fp8", codes="float8_e4m3fn", first_sm=89, smooths=False)
