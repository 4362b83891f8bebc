"""Compiles a kernel as CuPy would. NVRTC needs no GPU."""

import hashlib

import platformdirs

from gpuload.backend.cuda import NVRTC_OPTIONS

_ADDED_BY_CUPY = ("-ftz=true", "-arch=sm_90", "--device-as-default-execution-space")
_OPTIONS = [option.encode() for option in (*NVRTC_OPTIONS, *_ADDED_BY_CUPY)]


def compile_errors(source):
    """The compiler's log if it fails, else None. A source that has passed is remembered."""
    from cuda.bindings import nvrtc

    digest = hashlib.sha256(repr((source, _OPTIONS, nvrtc.nvrtcVersion())).encode()).hexdigest()
    passed = platformdirs.user_cache_path("gpuload", ensure_exists=True) / "nvrtc-passed" / digest
    if passed.exists():
        return None
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(_OPTIONS), _OPTIONS)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            return log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
    return None
