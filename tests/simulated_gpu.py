"""A device that runs the CUDA side of the kernels on the CPU, thread by thread.

It uses the real grids, blocks and run length, and stages host memory as a GPU does. Fresh memory is filled with junk,
so a voxel that no thread writes shows. It says nothing about CuPy, streams or speed.
"""

import ctypes

import torch

from gpuload.backend.compiler import build
from gpuload.backend.cuda import grid_launcher
from gpuload.backend.host import HostDevice

_CUDA = r"""
#define __CUDACC__
#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static thread_local
#define BUILTIN(T, name) static T name(T x) { return __builtin_##name(x); }
BUILTIN(float, floorf) BUILTIN(double, floor) BUILTIN(float, rintf) BUILTIN(double, rint)
BUILTIN(float, fabsf) BUILTIN(double, fabs) BUILTIN(float, sqrtf) BUILTIN(double, sqrt)
static float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
template <class T> T __ldg(const T* from) { return *from; }
template <class T> T atomicAdd(T* to, T x) { return __atomic_fetch_add(to, x, __ATOMIC_RELAXED); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
struct Dim { unsigned x, y, z; };
static thread_local Dim threadIdx, blockIdx, blockDim;
#include <ucontext.h>
static thread_local ucontext_t scheduler, *running;
static void __syncthreads() { swapcontext(running, &scheduler); }
"""

# Where a kernel synchronises, each thread is a coroutine, and all take turns up to the next barrier.
_DRIVER = r"""
static thread_local const i64* a;
static thread_local bool finished;
static void one_thread() { kernel((const Row*)a[0], a[1], a[2], a[3], BUFFERS); finished = true; }
struct Coroutine { ucontext_t context; bool done; char stack[1 << 15]; };
extern "C" void simulate(const unsigned* grid, const unsigned* block, const i64* arguments) {
  a = arguments, blockDim = {block[0], block[1], block[2]};
  unsigned count = block[0] * block[1] * block[2];
  Coroutine* threads = SYNCHRONISES ? new Coroutine[count] : nullptr;
  for (i64 b = 0; b < (i64)grid[0] * grid[1] * grid[2]; b++) {
    blockIdx = {(unsigned)(b % grid[0]), (unsigned)(b / grid[0] % grid[1]), (unsigned)(b / grid[0] / grid[1])};
    for (unsigned turn = 0, left = count; left; turn++)
      for (unsigned t = 0; t < count; t++) {
        threadIdx = {t % block[0], t / block[0] % block[1], t / block[0] / block[1]};
        if (!threads) { one_thread(), left--; continue; }
        Coroutine& thread = threads[t];
        if (turn == 0) {
          getcontext(&thread.context);
          thread.context.uc_stack.ss_sp = thread.stack, thread.context.uc_stack.ss_size = sizeof(thread.stack);
          thread.context.uc_link = &scheduler, thread.done = false;
          makecontext(&thread.context, one_thread, 0);
        }
        if (thread.done) continue;
        finished = false, running = &thread.context;
        swapcontext(&scheduler, running);
        thread.done = finished, left -= finished;
      }
  }
  delete[] threads;
}
"""

_FLAGS = ("-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-std=c++17", "-w")


class SimulatedGpu(HostDevice):
    is_gpu = True

    def __str__(self):
        return "a simulated gpu"

    def _build(self, variant):
        buffers = ", ".join(f"(char*)a[{4 + slot}]" for slot in range(variant.buffers))
        driver = _DRIVER.replace("BUFFERS", buffers).replace("SYNCHRONISES", str(int(variant.entry == "gather")))
        simulate = build(_CUDA + variant.source() + driver, _FLAGS).simulate

        def function(grid, block, arguments, stream):
            assert 0 < grid[0] < 2**31 and 0 < min(grid[1:]) <= max(grid[1:]) <= 65535, "CUDA refuses this grid"
            assert 0 < block[0] * block[1] * block[2] <= 1024 and block[2] <= 64, "CUDA refuses this block"
            assert all(type(argument) is int for argument in arguments), "CuPy would pack these otherwise"
            dimensions = (ctypes.c_uint * 3)(*grid), (ctypes.c_uint * 3)(*block)
            simulate(*dimensions, (ctypes.c_int64 * len(arguments))(*arguments))

        return grid_launcher(variant, function)

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        tensor.view(-1).view(torch.uint8).fill_(0x7F)
        return tensor


SIMULATED_GPU = SimulatedGpu()
