// The median filter, bound by its comparisons: about a third of the window's voxels squared.

#ifdef __CUDA_ARCH__
#define GPU_UNROLL_BY(count) PRAGMA(unroll count)
#else
#define GPU_UNROLL_BY(count)
#endif

// The median of a window of X by Y by Z voxels that begins at each position. The input is larger by as much.
//
// Of any COUNT / 2 + 2 values, neither the least nor the greatest can be the median. So that many are held, those two
// are dropped, and the next value takes a free place, until three are left.
template <int X, int Y, int Z, class In> struct WindowMedian {
  In in;

  static constexpr int COUNT = X * Y * Z, HELD = COUNT / 2 + 2;
  // A GPU can keep a small window in registers, if every index is known.
  static constexpr int UNROLLED = COUNT <= 27 ? COUNT : 1;

  static BOTH void order(const Line& line, float* __restrict__ low, float* __restrict__ high) {
    LANES(i, line) {
      float a = low[i], b = high[i];
      low[i] = least(a, b), high[i] = most(b, a);
    }
  }

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    float held[HELD][RUN];
    GPU_UNROLL_BY(UNROLLED) for (int t = 0; t < COUNT; t++) {
      Line tap = line;
      tap.at[0] += t / (Y * Z), tap.at[1] += t / Z % Y, tap.at[2] += t % Z;
      in.read(bases, tap, held[least(t, HELD - 1)]);
      int first = t - (HELD - 1);
      if (first < 0) continue;
      GPU_UNROLL_BY(UNROLLED) for (int k = first + 1; k < HELD; k++) order(line, held[first], held[k]);
      GPU_UNROLL_BY(UNROLLED) for (int k = first + 1; k < HELD - 1; k++) order(line, held[k], held[HELD - 1]);
    }
    LANES(i, line) v[i] = (V)held[HELD - 2][i];
  }
};
