import subprocess
import sys

import pytest

IMPORT = "from mpsoftmax.gluon.compat import mx"


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_mxnet_computes_on_a_numpy_without_the_old_names():
    result = python(
        "import numpy\n"
        "for name in 'PZERO NZERO NINF PINF NAN NaN Inf alltrue sometrue round_ product msort "
        "in1d trapz __getattr__'.split(): vars(numpy).pop(name, None)\n"
        f"{IMPORT}\n"
        "print((mx.nd.arange(3) * 2).asnumpy().tolist(), numpy.in1d([[1, 2]], [2]).tolist())"
    )
    assert result.stdout == "[0.0, 2.0, 4.0] [False, True]\n", result.stderr


def test_without_mxnet_the_error_names_the_extras():
    result = python(f"import sys; sys.modules['mxnet'] = None; {IMPORT}")
    assert "MXNet is not installed; install mpsoftmax with the `cpu` or `cu112`" in result.stderr


@pytest.mark.parametrize(
    ("library", "advice"),
    [
        ("libcuda.so.1", "no NVIDIA driver is installed"),
        ("libcudnn.so.8", "`cu112` extra"),
        ("libgomp.so.1", "apt install libgomp1 libquadmath0"),
        ("libquadmath.so.0", "apt install libgomp1 libquadmath0"),
        ("libstdc++.so.6", "could not load a library"),
    ],
)
def test_a_missing_library_is_explained(tmp_path, library, advice):
    (tmp_path / "mxnet.py").write_text(f"raise OSError('{library}: cannot open shared object')")
    result = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {IMPORT}")
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and library in last_line and advice in last_line
    assert ("CUDA libraries" in last_line) == (library == "libcudnn.so.8")
