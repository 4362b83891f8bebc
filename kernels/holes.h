// Boxes that are filled or shuffled. A run that touches none pays a few comparisons for each.

template <int Most> struct HoleBoxes {
  int count, start[3][Most], size[3][Most];

  // Whether `line` may touch any box. Most lines miss them all, and this finds that out without a branch.
  BOTH bool near(const Line& line) const {
    int low[3], high[3], touched = 0;
    UNROLL for (int d = 0; d < 3; d++) {
      int first = line.position(d, line.lo), last = line.position(d, line.hi - 1);
      low[d] = least(first, last), high[d] = most(first, last);
    }
    for (int h = 0; h < Most; h++) {
      auto meets = [&](int d) { return (high[d] >= start[d][h]) & (low[d] < start[d][h] + size[d][h]); };
      touched |= meets(0) & meets(1) & meets(2);
    }
    return touched;
  }

  // The lanes of `line` that lie in box h. There are none if lo >= hi.
  BOTH Line lanes_in(int h, Line line) const {
    UNROLL for (int d = 0; d < 3; d++) {
      int p = line.at[d] - start[d][h], n = size[d][h];
      if (line.step[d] > 0) line.lo = most(line.lo, -p), line.hi = least(line.hi, n - p);
      else if (line.step[d] < 0) line.lo = most(line.lo, p - n + 1), line.hi = least(line.hi, p + 1);
      else if (p < 0 || p >= n) line.hi = 0;
    }
    return line;
  }
};

// Painter: even noise from `low` to `high`, inside the boxes or everywhere else.
template <bool Inside, class Boxes, class Low, class High, class Bits> struct FillHoles {
  Boxes boxes;
  Low low;
  High high;
  Bits bits;

  template <class V> BOTH void paint(Bases bases, const Line& line, V* v) const {
    int count = boxes.near(line) ? boxes.count : 0;
    if (Inside && !count) return;
    auto random = bits.along(line);
    float from = low.of(bases, line.c), span = high.of(bases, line.c) - from;
    auto fill = [&](int i) { return (V)madd(unit_interval(random(i)), span, from); };
    V filled[RUN];
    if (!Inside) { LANES(i, line) filled[i] = fill(i); }
    for (int h = 0; h < count; h++) {
      Line hole = boxes.lanes_in(h, line);
      if (Inside) { LIVE_LANES(i, hole) v[i] = fill(i); }
      else { LIVE_LANES(i, hole) filled[i] = v[i]; }
    }
    if (!Inside) { LANES(i, line) v[i] = filled[i]; }
  }
};

// The host has no vector division of integers, and that of doubles is exact enough to truncate.
BOTH int whole_quotient(int a, int b) { return ON_GPU ? a / b : (int)((double)a / b); }

// `at` moved on by a random share of `length`, wrapping around.
BOTH int randomly_rotated(int at, int length, u32 seed) {
  at += (int)(unit_interval(scrambled(seed)) * length);
  return at >= length ? at - length : at;
}

// A keyed permutation of 0 to count - 1, worked out for each lane's index alone. The indices fill the rows of a square,
// the last perhaps in part; each round rotates every row and then every column by a hash of its number.
BOTH void permute_indices(u32 key, int count, const Line& line, int* index) {
  int width = (int)root((float)(count - 1)) + 1, full_rows = count / width, rest = count % width;
  int row[RUN], column[RUN];
  LIVE_LANES(i, line) row[i] = whole_quotient(index[i], width), column[i] = index[i] - row[i] * width;
  for (int round = 0, rounds = count < 64 ? 12 : 3; round < rounds; round++) {  // short rows mix slowly
    u32 along = key = scrambled(key + 1), across = key = scrambled(key + 1);
    LIVE_LANES(i, line) {
      column[i] = randomly_rotated(column[i], row[i] < full_rows ? width : rest, along + row[i] * 0x9e3779b9u);
      row[i] = randomly_rotated(row[i], full_rows + (column[i] < rest), across + column[i] * 0x9e3779b9u);
    }
  }
  LIVE_LANES(i, line) index[i] = row[i] * width + column[i];
}

// Each box is shuffled in turn, so a voxel is traced back through them from the last to the first.
template <class Index, class Boxes, class In> struct ShuffleHoles {
  u32 seed;
  Boxes boxes;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    in.read(bases, line, v);
    if (!boxes.near(line)) return;
    int x[RUN], y[RUN], z[RUN];
    Line moved = line;  // spans the lanes that may have left their place
    moved.lo = RUN, moved.hi = 0;
    for (int h = boxes.count - 1; h >= 0; h--) {
      Line hole = boxes.lanes_in(h, line);
      if (hole.lo < hole.hi) {
        if (moved.hi == 0) {
          LANES(i, line) x[i] = line.position(0, i), y[i] = line.position(1, i), z[i] = line.position(2, i);
        }
        moved.lo = least(moved.lo, hole.lo), moved.hi = most(moved.hi, hole.hi);
      }
      if (moved.hi > 0) trace_back(h, moved, x, y, z);
    }
    if (moved.hi == 0) return;
    Index at[RUN], strides[3] = {(Index)in.stride(0), (Index)in.stride(1), (Index)in.stride(2)};
    V shuffled[RUN];
    if (ON_GPU) { LANES(i, line) at[i] = 0; }
    LIVE_LANES(i, moved) at[i] = x[i] * strides[0] + y[i] * strides[1] + z[i] * strides[2];
    in.read(bases, Scattered<Index>{line.c, moved.lo, moved.hi, at}, shuffled);
    LIVE_LANES(i, moved) v[i] = shuffled[i];
  }

  BOTH void trace_back(int h, Line moved, int* x, int* y, int* z) const {
    int x0 = boxes.start[0][h], y0 = boxes.start[1][h], z0 = boxes.start[2][h];
    int nx = boxes.size[0][h], ny = boxes.size[1][h], nz = boxes.size[2][h], lo = RUN, hi = 0;
    int moves[RUN], flat[RUN];
    REDUCE_LANES(i, moved, reduction(min : lo) reduction(max : hi)) {
      moves[i] = ((u32)(x[i] - x0) < (u32)nx) & ((u32)(y[i] - y0) < (u32)ny) & ((u32)(z[i] - z0) < (u32)nz);
      flat[i] = moves[i] ? ((x[i] - x0) * ny + y[i] - y0) * nz + z[i] - z0 : 0;
      int early = moves[i] ? i : RUN, late = moves[i] ? i + 1 : 0;
      lo = early < lo ? early : lo, hi = late > hi ? late : hi;
    }
    if (hi == 0) return;
    moved.lo = lo, moved.hi = hi;
    permute_indices(scrambled(seed + h) + moved.c * 0x9e3779b9u, nx * ny * nz, moved, flat);
    LIVE_LANES(i, moved) {
      int row = whole_quotient(flat[i], nz), plane = whole_quotient(row, ny);
      x[i] += moves[i] * (x0 + plane - x[i]);  // a conditional store would keep the host from vectorising
      y[i] += moves[i] * (y0 + row - plane * ny - y[i]);
      z[i] += moves[i] * (z0 + flat[i] - row * nz - z[i]);
    }
  }
};
