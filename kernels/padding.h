// Padding that repeats voxels. It only moves data, so it is bound by memory bandwidth.

// `in` within a box of `size` at `before`, and folded copies of it around. A line falls into a few pieces, each of
// which runs straight through the input, forwards or backwards.
template <class Padding, class In> struct Folded {
  int before[3], size[3];
  In in;

  static BOTH int fold(int p, int n) { return p >= 0 && p < n ? p : (int)rounded(Padding::fold((float)p, n)); }

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    for (Line piece = line; piece.lo < line.hi; piece.lo = piece.hi) {
      UNROLL for (int d = 0; d < 3; d++) {
        int p = line.position(d, piece.lo) - before[d], at = fold(p, size[d]);
        if (line.step[d]) {
          int move = fold(p + line.step[d], size[d]) - at;
          piece.step[d] = move == -1 ? -1 : 1;
          piece.hi = least(line.hi, piece.lo + (move == 1 ? size[d] - at : move == -1 ? at + 1 : 1));
        }
        piece.at[d] = at - piece.lo * piece.step[d];
      }
      V w[RUN];
      if (ON_GPU) { LANES(i, line) w[i] = 0; }
      in.read(bases, piece, w);
      LIVE_LANES(i, piece) v[i] = w[i];
    }
  }
};
