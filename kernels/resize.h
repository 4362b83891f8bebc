// Resizing, as torch.nn.functional.interpolate does it. Bound by its scattered loads, like any warp.

// The part of a resized volume that is kept: it begins at `start`, and is padded where it reaches past `length`.
template <class Padding> struct ResizedFrame {
  int length[3], start[3];
  BOTH int index(int axis, int position) const {
    return (int)rounded(Padding::fold((float)(position + start[axis]), length[axis]));
  }
};

// A locator for Warp. It rounds in torch's steps, because they decide which voxel is the nearest.
template <class R, class Frame> struct ScaledMap {
  typedef R Coordinate;
  R scale[3], lead, lag;
  Frame frame;

  BOTH void locate(Bases, const Line& line, R (*x)[RUN]) const {
    UNROLL for (int d = 0; d < 3; d++) {
      R by = scale[d], before = lead, after = lag;
      auto read_at = [&](int position) { return by * ((R)frame.index(d, position) + before) - after; };
      R first = read_at(line.at[d]);
      if (line.step[d]) { LANES(i, line) x[d][i] = read_at(line.position(d, i)); }
      else { LANES(i, line) x[d][i] = first; }
    }
  }
};

// The mean of the inputs that an output voxel touches. They are added in one order, whichever way the line runs.
template <class Index, class Frame, class In> struct AreaMean {
  int size[3];
  Frame frame;
  In in;

  // q * n / m, rounded down or up, with no division: a float is at most one off, and the remainder tells which way.
  template <bool Up> static BOTH int scaled(int q, int n, int m, float ratio) {
    int guess = (int)((float)q * ratio), rest = (int)((u32)q * n - (u32)guess * m);
    return Up ? guess + (rest > 0) + (rest > m) - (rest <= -m) : guess + (rest >= m) - (rest < 0);
  }

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    // Only the axis along the line differs among the lanes.
    int count[RUN], taps[3], across = 1;
    Index first[RUN], at[RUN], stride[3], corner = 0, along = 0;
    UNROLL for (int d = 0; d < 3; d++) {
      int n = size[d], m = frame.length[d];
      float ratio = (float)n / (float)m;
      Index step = (Index)in.stride(d);
      if (line.step[d]) {
        int longest = 0;
        LANES(i, line) {
          int q = frame.index(d, line.position(d, i)), from = scaled<false>(q, n, m, ratio);
          first[i] = from * step, count[i] = scaled<true>(q + 1, n, m, ratio) - from;
          longest = most(longest, count[i]);
        }
        taps[d] = longest, stride[d] = 0, along = step;
      } else {
        int q = frame.index(d, line.at[d]), from = scaled<false>(q, n, m, ratio);
        taps[d] = scaled<true>(q + 1, n, m, ratio) - from, stride[d] = step;
        corner += from * step, across *= taps[d];
      }
    }
    Scattered<Index> where = {line.c, line.lo, line.hi, at};
    float sum[RUN], value[RUN];
    LANES(i, line) sum[i] = 0;
    for (int a = 0; a < taps[0]; a++)
      for (int b = 0; b < taps[1]; b++)
        for (int c = 0; c < taps[2]; c++) {
          int t = line.step[0] ? a : line.step[1] ? b : c;
          Index beside = corner + a * stride[0] + b * stride[1] + c * stride[2], ahead = t * along;
          LANES(i, line) at[i] = beside + first[i] + (t < count[i] ? ahead : 0);
          in.read(bases, where, value);
          LANES(i, line) sum[i] += t < count[i] ? value[i] : 0;
        }
    LANES(i, line) v[i] = (V)(sum[i] / (float)(across * count[i]));
  }
};
