// What differs between the two targets. Every other header is one source for both.
//
// A kernel works on a run of neighbouring voxels at a time: a few per GPU thread, and on the host enough for the
// compiler to vectorise each loop over them. LANES may also visit the run's unused lanes, which spares the GPU a test;
// LIVE_LANES never does, and guards memory.
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;
typedef signed char i8;

#define PRAGMA(text) _Pragma(#text)

#ifdef __CUDACC__
#define BOTH __device__ __forceinline__
#define UNROLL PRAGMA(unroll)
#define GPU_UNROLL UNROLL
#define LANES(i, run) UNROLL for (int i = 0; i < RUN; i++)
#define LIVE_LANES(i, run) LANES(i, run) if (i >= (run).lo && i < (run).hi)
#define REDUCE_LANES(i, run, ...) LIVE_LANES(i, run)
#define MATH(name) name
constexpr bool ON_GPU = true;
constexpr int RUN = 4;
template <class T> BOTH T fetch(const T* from) { return __ldg(from); }
BOTH void stream_out(void*, const void*, int) {}
// The workers of one part in `gather` can share memory. On the host a part has only one.
#define SHARED __shared__
BOTH void await_workers() { __syncthreads(); }
BOTH void count_shared(u32* counter, u32 count) { atomicAdd(counter, count); }
BOTH u32 bits_of(float x) { return __float_as_uint(x); }
BOTH float from_bits(u32 bits) { return __uint_as_float(bits); }
#else
#define BOTH inline __attribute__((always_inline))
#define UNROLL PRAGMA(GCC unroll 4)
#define GPU_UNROLL
#define LANES(i, run) for (int i = (run).lo, end_ = (run).hi; i < end_; i++)
#define LIVE_LANES LANES
#define REDUCE_LANES(i, run, ...) PRAGMA(omp simd __VA_ARGS__) for (int i = (run).lo; i < (run).hi; i++)
#define MATH(name) __builtin_##name
constexpr bool ON_GPU = false;
constexpr int RUN = 256;
template <class T> BOTH T fetch(const T* from) { return *from; }
// Writes whole cache lines without first reading them. The atomic that ends each task makes them visible.
BOTH void stream_out(void* to, const void* from, int bytes) {
#if defined(__SSE2__) && !defined(__clang__)
  typedef i64 Quad __attribute__((vector_size(16), may_alias));
  for (int i = 0; i < bytes / 16; i++) __builtin_ia32_movntdq((Quad*)to + i, ((const Quad*)from)[i]);
#else
  __builtin_memcpy(to, from, bytes);
#endif
}
#define SHARED
BOTH void await_workers() {}
BOTH void count_shared(u32* counter, u32 count) { *counter += count; }
BOTH u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
BOTH float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
#endif

// Hides how a pointer was made, so that a GPU finds each voxel from it with one multiply-add.
template <class T> BOTH T* opaque(T* pointer) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(pointer));
#endif
  return pointer;
}

// Most cards take 32 or 64 times as long over a double as over a float. Those for data centres do not.
#if !defined(__CUDACC__) || __CUDA_ARCH__ == 700 || __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr bool FAST_DOUBLES = true;
#else
constexpr bool FAST_DOUBLES = false;
#endif
