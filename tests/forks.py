"""Real processes, forked from a server that has already done the slow imports."""

import multiprocessing

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "mpsoftmax.face.training.command",
        "mpsoftmax.face.training.gluon",
        "mpsoftmax.face.training.torch",
        "mpsoftmax.run.loop",
    ]
)


def start_process(function, *arguments):
    process = _context.Process(target=function, args=arguments, daemon=True)
    process.start()
    return process
