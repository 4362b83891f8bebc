// Where SciPy's splines of order 0 and 1 differ from torch's nearest and linear. These are parts of a Warp.

// A padding. Unlike Zeros, it blends nothing across the edge: past the centre of the last voxel, all is blank.
struct Bounded {
  static constexpr bool BLANK = true;
  template <class R> static BOTH R fold(R x, int n) { return (x >= 0) & (x <= (R)(n - 1)) ? x : (R)-3; }
};

// An interpolation. Unlike Nearest, it always rounds a half upwards.
struct HalfUp {
  static constexpr int TAPS = 1;
  template <class Padding, class R> static BOTH int tap(R x, int n, int, float& weight) {
    weight = 1;
    return (int)floored(Padding::fold(x, n) + (R)0.5);
  }
};
