// The arithmetic of nnU-Net's augmentation. Its intensity steps draw for each channel, so these structs hold numbers
// for each channel, and the launches for a batch do not grow with the channels. The nodes are bound by their
// loads: eight for each voxel in Vote and Coarsened, and 2 * radius + 1 in MirroredFilter.

// The two voxels that linear interpolation reads along each of the last Rank axes, as offsets into a source. Corner k
// takes the far one on axis d where bit 2 - d of k is set.
template <int Rank, class Index> struct Corners {
  static constexpr int COUNT = 1 << Rank;
  Index offset[3][2][RUN];

  static BOTH int side(int k, int d) { return k >> (2 - d) & 1; }

  template <class In> BOTH void read(Bases bases, const In& in, const Line& line, int k, float* v) const {
    Index at[RUN];
    LANES(i, line) at[i] = offset[0][side(k, 0)][i] + offset[1][side(k, 1)][i] + offset[2][side(k, 2)][i];
    in.read(bases, Scattered<Index>{line.c, line.lo, line.hi, at}, v);
  }
};

// Warps a label map: each voxel takes the label with the most linear weight among its corners, or without `votes` the
// nearest one. Beyond `size` the label is `fill`.
template <int Rank, class Index, class Locator, class In> struct Vote {
  int size[3], votes;
  float fill;
  Locator locator;
  In in;

  typedef Corners<Rank, Index> Taps;

  // nnU-Net compares thousandths of the weight as float16, which decides what counts as a tie.
  static BOTH float score_of(float weight) {
    u32 bits = bits_of(1000 * weight);
    return from_bits((bits + 0xfffu + (bits >> 13 & 1)) & ~0x1fffu);
  }

  // A tie goes to the nearest voxel's label if that is among the best, and else to the lowest label.
  BOTH float winner(const float (*label)[RUN], const float (*x)[RUN], int i) const {
    float weight[Taps::COUNT], nearest = 0;
    GPU_UNROLL for (int k = 0; k < Taps::COUNT; k++) {
      bool is_nearest = true;
      weight[k] = 1;
      UNROLL for (int d = 3 - Rank; d < 3; d++) {
        float below = floored(x[d][i]), beyond = x[d][i] - below;
        weight[k] *= Taps::side(k, d) ? beyond : 1 - beyond;
        is_nearest &= (rounded(x[d][i]) != below) == Taps::side(k, d);
      }
      nearest = is_nearest ? label[k][i] : nearest;
    }
    if (!votes) return nearest;
    float best = nearest, top = 0;
    GPU_UNROLL for (int k = 0; k < Taps::COUNT; k++) {
      float own = label[k][i], sum = 0;
      GPU_UNROLL for (int j = 0; j < Taps::COUNT; j++) sum += label[j][i] == own ? weight[j] : 0;
      float score = score_of(sum);
      bool wins = (score > top) | ((score == top) & (best != nearest) & ((own == nearest) | (own < best)));
      best = wins ? own : best, top = most(top, score);
    }
    return best;
  }

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    float x[3][RUN], label[Taps::COUNT][RUN], outside = fill;
    int inside[3][2][RUN], mixed[RUN];
    Taps taps;
    locator.locate(bases, line, x);
    UNROLL for (int d = 0; d < 3; d++) {
      int n = size[d];
      Index stride = (Index)in.stride(d);
      LANES(i, line) {
        int below = d < 3 - Rank ? 0 : (int)floored(clamped(x[d][i], -2.f, (float)n));
        UNROLL for (int t = 0; t < 2; t++) {
          int p = clamped(below + t, 0, n - 1);
          taps.offset[d][t][i] = p * stride, inside[d][t][i] = p == below + t;
        }
      }
    }
    LANES(i, line) mixed[i] = 0;
    GPU_UNROLL for (int k = 0; k < Taps::COUNT; k++) {
      taps.read(bases, in, line, k, label[k]);
      LANES(i, line) {
        int is_inside = inside[0][Taps::side(k, 0)][i] & inside[1][Taps::side(k, 1)][i] & inside[2][Taps::side(k, 2)][i];
        label[k][i] = is_inside ? label[k][i] : outside;
      }
      LANES(i, line) mixed[i] |= label[k][i] != label[0][i];
    }
    LANES(i, line) v[i] = (V)label[0][i];
    // Only the voxels on an edge between labels need the count.
    LIVE_LANES(i, line) if (mixed[i]) v[i] = (V)winner(label, x, i);
  }
};

// Shrinks each channel to its own `coarse` size by the nearest voxel, and enlarges it again linearly, in one read.
// Positions are rounded in the steps of torch's interpolate, because those decide which voxel is the nearest.
template <int Rank, int Channels, class Index, class In> struct Coarsened {
  int size[3], coarse[Channels][3];
  In in;

  typedef Corners<Rank, Index> Taps;

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    float weight[3][2][RUN], sum[RUN], value[RUN];
    Taps taps;
    UNROLL for (int d = 0; d < 3; d++) {
      int n = size[d], m = coarse[line.c][d];
      float down = (float)n / (float)m, up = (float)m / (float)n;
      Index stride = (Index)in.stride(d);
      LANES(i, line) {
        float x = most(up * ((float)line.position(d, i) + 0.5f) - 0.5f, 0.f), below = floored(x);
        weight[d][0][i] = 1 - (x - below), weight[d][1][i] = x - below;
        UNROLL for (int t = 0; t < 2; t++)
          taps.offset[d][t][i] = least((int)((least(below + t, (float)(m - 1)) + 0.5f) * down), n - 1) * stride;
      }
    }
    LANES(i, line) sum[i] = 0;
    GPU_UNROLL for (int k = 0; k < Taps::COUNT; k++) {
      taps.read(bases, in, line, k, value);
      const float *a = weight[0][Taps::side(k, 0)], *b = weight[1][Taps::side(k, 1)], *c = weight[2][Taps::side(k, 2)];
      LANES(i, line) sum[i] = madd(a[i] * b[i] * c[i], value[i], sum[i]);
    }
    LANES(i, line) v[i] = (V)sum[i];
  }
};

// Resizes to the nearest voxel as torch's nearest-exact does, where `scale` is the old length over the new. It reads
// whole lines and drops the voxels in between, so its input need not be stored.
template <class In> struct Thinned {
  int size[3];
  float scale[3];
  In in;

  BOTH int source(const Line& line, int d, int i) const {
    return least((int)(((float)line.position(d, i) + 0.5f) * scale[d]), size[d] - 1);
  }

  // How far lane i's voxel lies along the line, in the input.
  BOTH int along(const Line& line, int i) const {
    return line.step[0] * source(line, 0, i) + line.step[1] * source(line, 1, i) + line.step[2] * source(line, 2, i);
  }

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    V whole[RUN];
    for (Line part = line; part.lo < line.hi; part.lo = part.hi) {
      int first = along(line, part.lo);
      for (part.hi = line.hi; along(line, part.hi - 1) - first >= RUN;) part.hi--;
      Line inner = line;
      inner.lo = 0, inner.hi = along(line, part.hi - 1) - first + 1;
      UNROLL for (int d = 0; d < 3; d++) inner.at[d] = source(line, d, part.lo);
      in.read(bases, inner, whole);
      LIVE_LANES(i, part) v[i] = whole[along(line, i) - first];
    }
  }
};

// One axis of a separable filter with symmetric taps for each channel. It mirrors about the centres of the edge voxels.
template <int Axis, int Channels, int Taps, class In> struct MirroredFilter {
  int length, radius[Channels];
  float taps[Channels][Taps];
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    float sum[RUN], value[RUN];
    LANES(i, line) sum[i] = 0;
    for (int reach = radius[line.c], t = -reach; t <= reach; t++) {
      float tap = taps[line.c][t < 0 ? -t : t];
      // A line that crosses an edge is read in parts, each of which runs one way.
      for (Line part = line; part.lo < line.hi; part.lo = part.hi) {
        int p = length > 1 ? line.position(Axis, part.lo) + t : 0, step = line.step[Axis];
        for (; p < 0 || p >= length; step = -step) p = p < 0 ? -p : 2 * (length - 1) - p;
        part.hi = least(line.hi, part.lo + (step > 0 ? length - p : step < 0 ? p + 1 : RUN));
        part.at[Axis] = p - part.lo * step, part.step[Axis] = step;
        in.read(bases, part, value);
        LIVE_LANES(i, part) sum[i] = madd(tap, value[i], sum[i]);
      }
    }
    LANES(i, line) v[i] = (V)sum[i];
  }
};

// Map function. It raises each channel's range, or with a `sign` of -1 that of its negative, to the channel's power.
template <class Powers, class Statistics> struct ChannelPower {
  float sign;
  Powers powers;
  Statistics statistics;
  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    float span = s.high - s.low, from = sign > 0 ? s.low : -s.high;
    return [g = powers.of(bases, c), sign = sign, from, span, divisor = most(span, 1e-7f)](float x) {
      float place = (sign * x - from) / divisor, power = exponential(g * logarithm(most(place, 0x1p-126f)));
      return sign * ((place > 0 ? power : 0) * span + from);
    };
  }
};

// Zip function. In the `chosen` channels, the value becomes `fill` where the label is negative.
template <class Chosen> struct FillOutside {
  float fill;
  Chosen chosen;
  BOTH auto bind(Bases bases, int c) const {
    return [on = chosen.of(bases, c) != 0, fill = fill](float x, float label) { return on & (label < 0) ? fill : x; };
  }
};

// Map function. Channel c is 1 where the value is one of labels[c]; a shorter set repeats a member.
template <int Channels, int Width> struct InLabelSet {
  float labels[Channels][Width];
  BOTH auto bind(Bases, int c) const {
    return [set = labels[c]](float x) {
      int found = 0;
      UNROLL for (int k = 0; k < Width; k++) found |= x == set[k];
      return (float)found;
    };
  }
};
