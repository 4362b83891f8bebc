// Functions for Map and Zip, and painters for Paint. They ride along with a read, and only the noise costs more than
// its memory traffic.

// One number for all channels (N = 1), or one for each.
template <int N> struct PerChannel {
  float values[N];
  BOTH float of(Bases, int c) const {
    if constexpr (!ON_GPU || N > 8) return values[N == 1 ? 0 : c];
    float chosen = values[0];  // registers cannot be indexed
    GPU_UNROLL for (int k = 1; k < N; k++) chosen = c == k ? values[k] : chosen;
    return chosen;
  }
};

template <class Format> struct Cast {
  BOTH auto bind(Bases, int) const {
    return [](auto x) { return Format::decode(Format::encode(x)); };
  }
};

// A file's header scaling. One rounding, from double, as nibabel's followed by a cast.
struct FileScale {
  double slope, intercept;
  int whole;
  BOTH auto bind(Bases, int) const {
    return [*this](double x) {
      double scaled = x * slope + intercept;
      return whole ? rounded(scaled) : scaled;
    };
  }
};

// x * gain + offset, in the precision of the values.
template <class Gain, class Offset> struct Scale {
  Gain gain;
  Offset offset;
  BOTH auto bind(Bases bases, int c) const {
    return [g = gain.of(bases, c), o = offset.of(bases, c)](auto x) { return x * g + o; };
  }
};

struct Clip {
  double low, high;
  BOTH auto bind(Bases, int) const {
    return [*this](auto x) { return clamped(x, (decltype(x))low, (decltype(x))high); };
  }
};

// [from, from + span] becomes [to, to + to_span].
struct Stretch {
  float from, span, to, to_span;
  BOTH auto bind(Bases, int) const {
    return [*this](float x) { return (x - from) / span * to_span + to; };
  }
};

// The volume's own range becomes [to, to + to_span]; a constant one is multiplied by `flat_gain`.
template <class Statistics> struct StretchRange {
  float to, to_span, flat_gain;
  Statistics statistics;
  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    Stretch stretch = {s.low, s.high - s.low, to, to_span};
    return (s.low == s.high ? Stretch{0, 1, 0, flat_gain} : stretch).bind(bases, c);
  }
};

template <class Statistics> struct Mean {
  Statistics statistics;
  BOTH float of(Bases bases, int c) const { return statistics.of(bases, c).mean; }
};

template <class Statistics> struct Deviation {
  Statistics statistics;
  BOTH float of(Bases bases, int c) const { return statistics.of(bases, c).deviation; }
};

template <class Subtrahend, class Divisor> struct Normalize {
  int nonzero;
  Subtrahend subtrahend;
  Divisor divisor;
  BOTH auto bind(Bases bases, int c) const {
    float by = divisor.of(bases, c);
    return [skip_zeros = nonzero, less = subtrahend.of(bases, c), by = by == 0 ? 1 : by](float x) {
      return (skip_zeros != 0) & (x == 0) ? 0 : (x - less) / by;
    };
  }
};

// 1 where the comparison with `limit` holds. It is a set of the outcomes: 1 below, 2 equal, 4 above.
struct Compare {
  float limit;
  int outcomes;
  BOTH auto bind(Bases, int) const {
    return [*this](float x) { return (float)((outcomes & (x < limit ? 1 : x > limit ? 4 : x == limit ? 2 : 0)) != 0); };
  }
};

// Random bits that depend on the sample's seed and the voxel, and on nothing about the launch.
struct VoxelBits {
  u32 seed[2];
  int shape[3];
  BOTH u32 index(int c, const int* p) const { return (((u32)c * shape[0] + p[0]) * shape[1] + p[1]) * shape[2] + p[2]; }
  BOTH auto along(const Line& line) const {
    return [first = index(line.c, line.at), step = index(0, line.step), a = seed[0], b = seed[1]](int i) {
      return scrambled(scrambled((first + i * step) ^ a) + b);
    };
  }
};

template <class Bits> struct GaussianNoise {
  float mean, deviation;
  Bits bits;
  template <class V> BOTH void paint(Bases, const Line& line, V* v) const {
    auto random = bits.along(line);
    float m = mean, d = deviation;
    LANES(i, line) v[i] = (V)((float)v[i] + madd(d, gaussian(random(i)), m));
  }
};
