"""Loading a checkpoint's tokenizer or image processor."""

import pytest

from helpers import python
from helpers.checkpoints import needs_samples, write_image_processor, write_tokenizer

pytestmark = needs_samples


@pytest.mark.parametrize(
    ("write", "load"), [(write_tokenizer, "load_tokenizer"), (write_image_processor, "load_image_processor")]
)
def test_a_processor_loads_without_a_warning_that_pytorch_is_missing(write, load):
    write("folder")
    printed = python(f"""
        import pathlib, sys
        sys.modules["torch"] = None
        sys.stderr = sys.stdout
        from tensoracle_cli.hub import processors
        processors.{load}(pathlib.Path("folder"))
        import transformers
        transformers.logging.get_logger().warning("another warning")
    """)
    assert printed.splitlines() == ["[transformers] another warning"]
