// Choosing crop centres by label. Each kernel reads the label once, and is bound by that.

// Zip function: the class `value` where `allowed`, else none (-1). The class `exempt` needs no permission.
struct Admit {
  float exempt;
  BOTH auto bind(Bases, int) const {
    return [*this](float value, float allowed) { return (allowed != 0) | (value == exempt) ? value : -1; };
  }
};

// Map function: a one-hot channel's own number where it is set, else none.
struct ChannelNumber {
  BOTH auto bind(Bases, int c) const {
    return [c](float x) { return x != 0 ? (float)c : -1; };
  }
};

// Map function: 1 where the value is the channel's number.
struct IsChannel {
  BOTH auto bind(Bases, int c) const {
    return [c](float x) { return (float)(x == (float)c); };
  }
};

// Sink: for each 32 voxels in row-major order, a word per class with the bits of its members. `in` holds classes.
template <class Out, class In> struct ClassBits {
  int shape[3], size[3], channels, classes;
  Out out;
  In in;

  BOTH void run(Bases bases, int x, int y, int) const {
    i64 word = (i64)x * shape[1] + y, voxels = (i64)size[0] * size[1] * size[2];
    int bits = (int)least<i64>(32, voxels - 32 * word);
    if (bits <= 0) return;
    u32* words = out.template as<u32>(bases) + word * classes;
    for (int k = 0; k < classes; k++) words[k] = 0;
    for (int bit = 0; bit < bits;) {
      i64 flat = 32 * word + bit;
      u32 index = (u32)(flat / size[2]);
      int z = (int)(flat % size[2]);
      Line line = line_at(0, index / size[1], index % size[1], z, least(size[2], z + bits - bit));
      for (; line.c < channels; line.c++) {
        float v[RUN];
        in.read(bases, line, v);
        int first = (int)v[0], same = 0;
        LIVE_LANES(i, line) same += v[i] == v[0];
        if (same == line.hi) {  // the usual case, inside an organ or the background
          if (v[0] == first && first >= 0 && first < classes) words[first] |= (u32)((1ull << same) - 1) << bit;
        } else LIVE_LANES(i, line) {
          int k = (int)v[i];
          if (v[i] == k && k >= 0 && k < classes) words[k] |= 1u << (bit + i);
        }
      }
      bit += line.hi;
    }
  }
};

// Sink of shape (x, y, 1): the sum along z, for each channel.
template <class V, class Out, class In> struct SumLines {
  int shape[3], length, channels;
  Out out;
  In in;

  BOTH void run(Bases bases, int x, int y, int) const {
    for (int c = 0; c < channels; c++) {
      double sum = 0;
      for (int z = 0; z < length; z += RUN) {
        Line line = line_at(c, x, y, z, length);
        V v[RUN];
        in.read(bases, line, v);
        REDUCE_LANES(i, line, reduction(+ : sum)) sum += v[i];
      }
      out.template as<double>(bases)[((i64)c * shape[0] + x) * shape[1] + y] = sum;
    }
  }
};

// Walks along weights until `left` is used up. Rounding may leave some over, so it stops at the last one above zero.
struct Walk {
  double left;
  int at;
  bool done;
  BOTH void pass(int position, double weight) {
    if (done || !(weight > 0)) return;
    at = position, done = left < weight;
    if (!done) left -= weight;
  }
};

// Sink of shape (1, 1, 1): draws a channel by `ratios` among those with any weight, then a voxel by its weight, and
// writes the start of the crop of `patch` around it. With no weight at all, every voxel is as likely.
template <class Ratios, class Planes, class Lines, class Out, class In> struct PickStart {
  int shape[3], size[3], patch[3], channels;
  double class_draw, voxel_draw;
  Ratios ratios;
  Planes planes;
  Lines lines;
  Out out;
  In in;

  BOTH double total(Bases bases, int c) const {
    double sum = 0;
    for (int x = 0; x < size[0]; x++) sum += planes.template as<const double>(bases)[c * size[0] + x];
    return sum;
  }

  BOTH void run(Bases bases, int, int, int) const {
    double all = 0;
    for (int c = 0; c < channels; c++) all += total(bases, c) > 0 ? ratios.of(bases, c) : 0;
    i64 flat = (i64)(voxel_draw * size[0] * size[1] * size[2]);
    int centre[3] = {(int)(flat / size[2] / size[1]), (int)(flat / size[2] % size[1]), (int)(flat % size[2])};
    if (all > 0) {
      Walk k = {class_draw * all, 0, false};
      for (int c = 0; c < channels && !k.done; c++) k.pass(c, total(bases, c) > 0 ? ratios.of(bases, c) : 0);
      Walk x = {voxel_draw * total(bases, k.at), 0, false};
      const double* plane = planes.template as<const double>(bases) + k.at * size[0];
      for (int p = 0; p < size[0]; p++) x.pass(p, plane[p]);
      Walk y = {x.left, 0, false};
      const double* sums = lines.template as<const double>(bases) + ((i64)k.at * size[0] + x.at) * size[1];
      for (int p = 0; p < size[1]; p++) y.pass(p, sums[p]);
      Walk z = {y.left, 0, false};
      for (int p = 0; p < size[2]; p += RUN) {
        Line line = line_at(k.at, x.at, y.at, p, size[2]);
        float v[RUN];
        in.read(bases, line, v);
        LIVE_LANES(i, line) z.pass(p + i, v[i]);
      }
      centre[0] = x.at, centre[1] = y.at, centre[2] = z.at;
    }
    UNROLL for (int d = 0; d < 3; d++)
      out.template as<int>(bases)[d] = clamped(centre[d] - patch[d] / 2, 0, size[d] - patch[d]);
  }
};

// Map function: raises weights by as much as their least is below zero.
template <class Statistics> struct LiftAboveZero {
  Statistics statistics;
  BOTH auto bind(Bases bases, int c) const {
    return [low = least(statistics.of(bases, c).low, 0.f)](float x) { return x - low; };
  }
};
