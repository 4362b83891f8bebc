// Padding with values that are worked out from the lines along one axis, as NumPy's statistical modes and its ramp.
// A statistic reads the volume once, and the median once for each bit of a value.

// A statistic gives one value for each lane, from a function that calls back with each of its `length` voxels.
template <bool Greatest> struct LineExtreme {
  template <class V, class Each> static BOTH void of(const Line& line, int, V* v, Each each) {
    each([&](int t, const V* w) {
      // NaN wins, as in NumPy.
      LANES(i, line) v[i] = (t == 0) | (Greatest ? w[i] > v[i] : w[i] < v[i]) | (w[i] != w[i]) ? w[i] : v[i];
    });
  }
};

template <bool Rounds> struct LineMean {
  template <class V, class Each> static BOTH void of(const Line& line, int length, V* v, Each each) {
    double sum[RUN];
    LANES(i, line) sum[i] = 0;
    each([&](int, const V* w) { LANES(i, line) sum[i] += w[i]; });
    LANES(i, line) v[i] = (V)(Rounds ? rounded(sum[i] / length) : sum[i] / length);
  }
};

// Finds the upper middle value bit by bit, as the largest key that has at most half of the voxels below it.
template <bool Rounds> struct LineMedian {
  static BOTH u32 key_of(float x) { return bits_of(x) ^ ((u32)((int)bits_of(x) >> 31) | 0x80000000u); }
  static BOTH float value_of(u32 key) { return from_bits(key ^ ((u32)((int)~key >> 31) | 0x80000000u)); }

  template <class V, class Each> static BOTH void of(const Line& line, int length, V* v, Each each) {
    u32 upper[RUN], lower[RUN];
    int below[RUN];
    LANES(i, line) upper[i] = lower[i] = 0;
    for (u32 bit = 1u << 31; bit; bit >>= 1) {
      LANES(i, line) below[i] = 0;
      each([&](int, const V* w) { LANES(i, line) below[i] += key_of((float)w[i]) < (upper[i] | bit); });
      LANES(i, line) upper[i] |= below[i] <= length / 2 ? bit : 0;
    }
    LANES(i, line) below[i] = 0;
    each([&](int, const V* w) {
      LANES(i, line) {
        u32 key = key_of((float)w[i]);
        below[i] += key < upper[i], lower[i] = key < upper[i] ? most(lower[i], key) : lower[i];
      }
    });
    LANES(i, line) {
      double middle = ((double)value_of(2 * below[i] == length ? lower[i] : upper[i]) + value_of(upper[i])) / 2;
      v[i] = (V)(Rounds ? rounded(middle) : middle);
    }
  }
};

// A node of one plane: the statistic of the input's `length` planes.
template <class Statistic, class In> struct OverPlanes {
  int length;
  In in;

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    Statistic::of(line, length, v, [&](auto take) {
      V w[RUN];
      Line plane = line;
      for (plane.at[0] = 0; plane.at[0] < length; plane.at[0]++) in.read(bases, plane, w), take(plane.at[0], w);
    });
  }
};

// How far lane i lies along the unit vector `along`.
BOTH int distance_along(const int* along, const Line& line, int i) {
  return along[0] * line.position(0, i) + along[1] * line.position(1, i) + along[2] * line.position(2, i);
}

// `in` for the `size` voxels from `before` on one axis, and `other` beyond them.
template <class In, class Other> struct Margins {
  int along[3], before, size;
  In in;
  Other other;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    auto is_inside = [&](int i) { return (u32)(distance_along(along, line, i) - before) < (u32)size; };
    in.read(bases, line, v);
    if (is_inside(line.lo) && is_inside(line.hi - 1)) return;
    V w[RUN];
    other.read(bases, line, w);
    LIVE_LANES(i, line) v[i] = is_inside(i) ? v[i] : w[i];
  }
};

// A painter: what lies beyond the `size` voxels from `before` falls in even steps, to 0 at both ends of `length`.
template <bool Floors> struct Ramps {
  int along[3], before, size, length;

  template <class V> BOTH void paint(Bases, const Line& line, V* v) const {
    LIVE_LANES(i, line) {
      int at = distance_along(along, line, i), after = length - before - size;
      if (at >= before && at < before + size) continue;
      double ramp = at < before ? at * ((double)v[i] / before) : (length - 1 - at) * ((double)v[i] / after);
      v[i] = (V)(Floors ? floored(ramp) : ramp);
    }
  }
};
