// Padding that repeats voxels. It only moves data, so it is bound by memory bandwidth.

template <class Padding> constexpr bool REPEATS_EDGE = false;
template <> constexpr bool REPEATS_EDGE<Border> = true;

// `in` within a box of `size` at `before`, and folded copies of it around. A line falls into a few pieces, each of
// which runs straight through the input, forwards or backwards, or repeats one voxel.
template <class Padding, class In> struct Folded {
  int before[3], size[3];
  In in;

  static BOTH int fold(int p, int n) { return p >= 0 && p < n ? p : (int)rounded(Padding::fold((float)p, n)); }

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    Line piece = line;
    UNROLL for (int d = 0; d < 3; d++) if (!line.step[d]) piece.at[d] = fold(line.at[d] - before[d], size[d]);
    for (int end; piece.lo < line.hi; piece.lo = end) {
      end = piece.hi = piece.lo + 1;
      UNROLL for (int d = 0; d < 3; d++) {
        if (!line.step[d]) continue;
        int n = size[d], p = line.position(d, piece.lo) - before[d], at = fold(p, n);
        int move = fold(p + line.step[d], n) - at, to_the_box = (at - p) * line.step[d];
        piece.step[d] = move == -1 ? -1 : 1;
        piece.at[d] = at - piece.lo * piece.step[d];
        end = piece.hi = least(line.hi, piece.lo + (move == 1 ? n - at : move == -1 ? at + 1 : 1));
        if (REPEATS_EDGE<Padding> && move == 0) end = to_the_box > 0 ? least(line.hi, piece.lo + to_the_box) : line.hi;
      }
      if constexpr (ON_GPU) {  // where a read may write to every lane
        V w[RUN] = {};
        in.read(bases, piece, w);
        LIVE_LANES(i, piece) v[i] = w[i];
      } else in.read(bases, piece, v);
      if (end == piece.hi) continue;
      Line copies = piece;
      copies.hi = end;
      V edge = 0;
      LIVE_LANES(i, piece) edge = v[i];  // a loop, so that the GPU's lanes stay in registers
      LIVE_LANES(i, copies) v[i] = edge;
    }
  }
};
