// Boxes that are filled or shuffled. A run that touches none pays a few comparisons for each.

template <int Most> struct HoleBoxes {
  int count, start[Most][3], size[Most][3];

  // The lanes of `line` that lie in box h. There are none if lo >= hi.
  BOTH Line lanes_in(int h, Line line) const {
    UNROLL for (int d = 0; d < 3; d++) {
      int p = line.at[d] - start[h][d], n = size[h][d];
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
    auto random = bits.along(line);
    float from = low.of(bases, line.c), span = high.of(bases, line.c) - from;
    auto fill = [&](int i) { return (V)madd(unit_interval(random(i)), span, from); };
    V filled[RUN];
    if (!Inside) { LANES(i, line) filled[i] = fill(i); }
    for (int h = 0; h < boxes.count; h++) {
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

// A keyed permutation of 0 to count - 1, worked out for one index alone. The indices fill rows of `width`, the last
// perhaps in part; each round rotates every row and then every column by a hash of its number.
struct KeyedPermutation {
  u32 key;
  int count, width;

  BOTH int of(int index) const {
    int full_rows = whole_quotient(count, width), rest = count - full_rows * width;
    int row = whole_quotient(index, width), column = index - row * width;
    UNROLL for (u32 round = 0; round < 4; round++) {
      column = randomly_rotated(column, row < full_rows ? width : rest, key + (8 * row + 2 * round) * 0x9e3779b9u);
      row = randomly_rotated(row, full_rows + (column < rest), key + (8 * column + 2 * round + 1) * 0x9e3779b9u);
    }
    return row * width + column;
  }
};

// Each box is shuffled in turn, so a voxel is traced back through them from the last to the first.
template <class Index, class Boxes, class In> struct ShuffleHoles {
  u32 seed;
  Boxes boxes;
  In in;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    in.read(bases, line, v);
    int x[RUN], y[RUN], z[RUN];
    Line moved = line;  // spans the lanes that may have left their place
    moved.lo = RUN, moved.hi = 0;
    for (int h = boxes.count - 1; h >= 0; h--) {
      Line hole = boxes.lanes_in(h, line);
      if (hole.lo < hole.hi) {
        if (moved.hi == 0) { LANES(i, line) x[i] = line.position(0, i), y[i] = line.position(1, i), z[i] = line.position(2, i); }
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

  BOTH void trace_back(int h, const Line& moved, int* x, int* y, int* z) const {
    int x0 = boxes.start[h][0], y0 = boxes.start[h][1], z0 = boxes.start[h][2];
    int nx = boxes.size[h][0], ny = boxes.size[h][1], nz = boxes.size[h][2], any = 0;
    auto inside = [&](int i) { return ((u32)(x[i] - x0) < (u32)nx) & ((u32)(y[i] - y0) < (u32)ny) & ((u32)(z[i] - z0) < (u32)nz); };
    LIVE_LANES(i, moved) any |= inside(i);
    if (!any) return;
    KeyedPermutation permutation = {scrambled(scrambled(seed + h) + moved.c), nx * ny * nz, (int)root(nx * (float)ny * nz) + 1};
    LIVE_LANES(i, moved) {
      int moves = inside(i), flat = permutation.of(moves ? ((x[i] - x0) * ny + y[i] - y0) * nz + z[i] - z0 : 0);
      int row = whole_quotient(flat, nz), plane = whole_quotient(row, ny);
      x[i] = moves ? x0 + plane : x[i], y[i] = moves ? y0 + row - plane * ny : y[i], z[i] = moves ? z0 + flat - row * nz : z[i];
    }
  }
};
