// What NVRTC gives a kernel for free. This goes before the kernel's text, and leans on runtime.cpp.
#define __CUDACC__
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static

struct Triple { unsigned x, y, z; };
extern "C" const Triple threadIdx, blockIdx, blockDim, gridDim;
extern "C" void __syncthreads();
extern "C" void __syncwarp(unsigned mask = ~0u);
extern "C" unsigned long long stand_in_shuffle(unsigned long long bits, int lane, int offset, int flip);

template <class T> T shuffled(T x, int lane, int offset, int flip) {
  static_assert(sizeof(T) <= 8, "CUDA shuffles 64 bits at most");
  union { unsigned long long bits; T value; } both = {};
  both.value = x, both.bits = stand_in_shuffle(both.bits, lane, offset, flip);
  return both.value;
}
template <class T> T __shfl_sync(unsigned, T x, int lane) { return shuffled(x, lane % 32, 0, 0); }
template <class T> T __shfl_down_sync(unsigned, T x, unsigned offset) { return shuffled(x, -1, offset, 0); }
template <class T> T __shfl_xor_sync(unsigned, T x, int flip) { return shuffled(x, -1, 0, flip); }

#define BUILTIN(T, name) static T name(T x) { return __builtin_##name(x); }
BUILTIN(float, floorf) BUILTIN(double, floor) BUILTIN(float, rintf) BUILTIN(double, rint)
BUILTIN(float, fabsf) BUILTIN(double, fabs) BUILTIN(float, sqrtf) BUILTIN(double, sqrt)
#define IN_BOTH_TYPES(name) BUILTIN(float, name##f) BUILTIN(double, name)
IN_BOTH_TYPES(exp) IN_BOTH_TYPES(expm1) IN_BOTH_TYPES(log) IN_BOTH_TYPES(log1p) IN_BOTH_TYPES(log2)
IN_BOTH_TYPES(log10) IN_BOTH_TYPES(sin) IN_BOTH_TYPES(cos) IN_BOTH_TYPES(tanh)
#undef IN_BOTH_TYPES
#undef BUILTIN
#define OF_TWO(T, name) static T name(T x, T y) { return __builtin_##name(x, y); }
OF_TWO(float, powf) OF_TWO(double, pow) OF_TWO(float, fmodf) OF_TWO(double, fmod)
#undef OF_TWO
static float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static int __popc(unsigned x) { return __builtin_popcount(x); }
static int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return ((unsigned long long)high << 32 | low) >> by % 32; }
template <class T> T __ldg(const T* from) { return *from; }

// Threads take turns only at barriers, so these need no lock.
template <class T> T atomicAdd(T* to, T x) { T old = *to; *to = old + x; return old; }
template <class T> T atomicCAS(T* to, T expected, T x) { T old = *to; if (old == expected) *to = x; return old; }
template <class T> T atomicOr(T* to, T x) { T old = *to; *to = old | x; return old; }
template <class T> T atomicMin(T* to, T x) { T old = *to; *to = x < old ? x : old; return old; }
template <class T> T atomicMax(T* to, T x) { T old = *to; *to = x > old ? x : old; return old; }

// How runtime.cpp calls a kernel. The library's own image holds the kernel's constants and its shared memory.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
namespace stand_in {
struct Entry {
  long long parameters;
  void (*call)(const long long* arguments);
  const char *image_start, *image_end;
};
template <auto kernel, class... P> struct Caller {
  Caller(P... arguments) { kernel(arguments...); }
  static void call(const long long* next) { Caller{(P)*next++...}; }  // braces evaluate from left to right
};
template <auto kernel, class... P> constexpr Entry entry_of(void (*)(P...)) {
  static_assert(((sizeof(P) == 8) && ...), "CuPy passes a Python int as 64 bits");
  return {sizeof...(P), Caller<kernel, P...>::call, __ehdr_start, _end};
}
}
#define STAND_IN_EXPORT(kernel) \
  extern "C" __attribute__((visibility("default"))) const stand_in::Entry entry = stand_in::entry_of<kernel>(kernel);
