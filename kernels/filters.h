// One axis of a separable filter, bound by its 2 * radius + 1 loads for each voxel, most of which hit the cache.

// Symmetric taps along the unit vector `along`, with zeros beyond the `length` voxels of that axis.
template <int Taps, class In> struct AxisFilter {
  int along[3], length, radius;
  float taps[Taps];
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    int at = 0, step = 0;
    UNROLL for (int d = 0; d < 3; d++) at += along[d] * line.at[d], step += along[d] * line.step[d];
    float sum[RUN], value[RUN];
    LANES(i, line) sum[i] = 0;
    for (int t = -radius; t <= radius; t++) {
      Line shifted = line;
      UNROLL for (int d = 0; d < 3; d++) shifted.at[d] += t * along[d];
      int p = at + t;
      if (step > 0) shifted.lo = most(line.lo, -p), shifted.hi = least(line.hi, length - p);
      else if (step < 0) shifted.lo = most(line.lo, p - length + 1), shifted.hi = least(line.hi, p + 1);
      else if (p < 0 || p >= length) continue;
      if (shifted.lo >= shifted.hi) continue;
      in.read(bases, shifted, value);
      float tap = taps[t < 0 ? -t : t];
      LIVE_LANES(i, shifted) sum[i] = madd(tap, value[i], sum[i]);
    }
    LANES(i, line) v[i] = (V)sum[i];
  }
};

// Zip function: moves a value away from the other by a multiple of their difference.
struct AwayFrom {
  float by;
  BOTH auto bind(Bases, int) const {
    return [*this](float x, float other) { return x + by * (x - other); };
  }
};
