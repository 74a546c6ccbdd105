"""Recording an inference as a CUDA graph. TensorRT-RTX does this itself; TensorRT 11 leaves it to the caller."""

from collections.abc import Callable

from tensoracle_cli.engine import cuda


def capture(context: cuda.Context, stream: int, enqueue: Callable[[], bool]) -> cuda.Resource | None:
    """Capture a run as a CUDA graph. None where that fails, as with a loop or a size that depends on the data."""
    cu = cuda.driver()
    cuda.check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        recorded = enqueue()
    finally:
        status, graph = cu.cuStreamEndCapture(stream)
    if status:
        return None
    try:
        return (
            cuda.Resource(context, lambda: cu.cuGraphInstantiate(graph, 0), cu.cuGraphExecDestroy) if recorded else None
        )
    finally:
        cu.cuGraphDestroy(graph)
