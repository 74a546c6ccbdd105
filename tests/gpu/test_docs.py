"""The docs' code that needs a GPU."""

import pytest

from helpers import python
from helpers.docs import blocks


@pytest.mark.gpu
def test_the_api_page_runs():
    pytest.importorskip("torch")
    first, second = blocks("docs/api.md", "python")
    reopened = 'import torch\nengine = open_engine(define, declaration, name="tanh", graph_version=1)\n'
    assert python(f"{first}{reopened}{second}print(engine.cache, round(y[0, 0].item(), 4))") == "hit 0.7616\n"
