// Nodes that read a neighbourhood. All are bound by their scattered loads: eight per voxel for a linear warp.

// The host's compiler takes far longer over one huge function than over its parts, and a call for each line is cheap.
#ifdef __CUDACC__
#define LARGE BOTH
#else
#define LARGE __attribute__((noinline, flatten))
#endif

// A padding folds a coordinate back into the input. Only Zeros leaves any outside.
struct Zeros {
  static constexpr bool BLANK = true;
  template <class R> static BOTH R fold(R x, int n) { return clamped(x, (R)-3, (R)(n + 2)); }
};

struct Border {
  static constexpr bool BLANK = false;
  template <class R> static BOTH R fold(R x, int n) { return clamped(x, (R)0, (R)(n - 1)); }
};

// Mirrors about the outer faces of the edge voxels (Faces = 1) or about their centres (0).
template <int Faces> struct Mirror {
  static constexpr bool BLANK = false;
  template <class R> static BOTH R fold(R x, int n) {
    R period = (R)(2 * most(n - 1 + Faces, 1)), shifted = x + (R)0.5 * Faces;
    return Border::fold(absolute(shifted - period * rounded(shifted * (1 / period))) - (R)0.5 * Faces, n);
  }
};

struct Wrap {
  static constexpr bool BLANK = false;
  template <class R> static BOTH R fold(R x, int n) { return Border::fold(x - n * floored((x + (R)0.5) / n), n); }
};

// An interpolation turns a coordinate into the position and weight of its tap number t.
struct Nearest {
  static constexpr int TAPS = 1;
  template <class Padding, class R> static BOTH int tap(R x, int n, int, float& weight) {
    weight = 1;
    return (int)rounded(Padding::fold(x, n));
  }
};

struct Floor {
  static constexpr int TAPS = 1;
  template <class Padding, class R> static BOTH int tap(R x, int n, int, float& weight) {
    weight = 1;
    return (int)floored(Padding::fold(x, n));
  }
};

struct Linear {
  static constexpr int TAPS = 2;
  template <class Padding, class R> static BOTH int tap(R x, int n, int t, float& weight) {
    R folded = Padding::fold(x, n), below = floored(folded);
    weight = (float)(t ? folded - below : 1 - (folded - below));
    return (int)below + t;
  }
};

// Keys' cubic convolution with a = -0.75, as in torch, which pads each tap and not the coordinate.
struct Cubic {
  static constexpr int TAPS = 4;
  template <class Padding, class R> static BOTH int tap(R x, int n, int t, float& weight) {
    R position = floored(x) + (t - 1);
    float d = absolute((float)(x - position));
    // In factors, because the expanded polynomials lose a digit to cancellation.
    weight = (d - 1) * (t == 1 || t == 2 ? (1.25f * d - 1) * d - 1 : -0.75f * (d - 2) * (d - 2));
    return (int)rounded(Padding::fold(position, n));
  }
};

// Output position p reads matrix * (p, 1).
template <class R> struct AffineMap {
  typedef R Coordinate;
  R matrix[3][4];

  BOTH void locate(Bases, const Line& line, R (*x)[RUN]) const {
    UNROLL for (int d = 0; d < 3; d++) {
      R m0 = matrix[d][0], m1 = matrix[d][1], m2 = matrix[d][2], m3 = matrix[d][3];
      LANES(i, line)
        x[d][i] = madd(m2, (R)line.position(2, i), madd(m1, (R)line.position(1, i), madd(m0, (R)line.position(0, i), m3)));
    }
  }
};

// Output position p reads matrix * (p + field(p), 1). The field has one channel for each of the last Rank axes.
template <int Rank, class Affine, class Field> struct DisplacedMap {
  typedef typename Affine::Coordinate Coordinate;
  Affine affine;
  Field field;

  BOTH void locate(Bases bases, const Line& line, Coordinate (*x)[RUN]) const {
    affine.locate(bases, line, x);
    Line along = line;
    for (along.c = 0; along.c < Rank; along.c++) {
      float moved[RUN];
      field.read(bases, along, moved);
      UNROLL for (int d = 0; d < 3; d++) {
        Coordinate m = affine.matrix[d][3 - Rank + along.c];
        LIVE_LANES(i, line) x[d][i] = madd(m, (Coordinate)moved[i], x[d][i]);
      }
    }
  }
};

// Padding is taken at the edge of `size`, the crop window, so crop + warp equals the two steps run in turn.
// Index is int unless the source is too large for that.
template <int Rank, class Interpolation, class Padding, class Index, class Locator, class In> struct Warp {
  int size[3];
  Locator locator;
  In in;

  static constexpr int TAPS = Interpolation::TAPS;

  template <class V> LARGE void read(Bases bases, const Line line, V* __restrict__ v) const {
    typename Locator::Coordinate x[3][RUN];
    Index offset[3][TAPS][RUN], at[RUN];
    float weight[3][TAPS][RUN];
    locator.locate(bases, line, x);
    UNROLL for (int d = 0; d < 3; d++) {
      int n = size[d];
      Index stride = (Index)in.stride(d);
      if (d < 3 - Rank) { LANES(i, line) offset[d][0][i] = 0, weight[d][0][i] = 1; }
      else LANES(i, line) {
        UNROLL for (int t = 0; t < TAPS; t++) {
          float w;
          int p = Interpolation::template tap<Padding>(x[d][i], n, t, w), inside = clamped(p, 0, n - 1);
          offset[d][t][i] = inside * stride, weight[d][t][i] = Padding::BLANK && p != inside ? 0 : w;
        }
      }
    }
    Scattered<Index> taps = {line.c, line.lo, line.hi, at};
    if constexpr (TAPS == 1) {
      LANES(i, line) at[i] = offset[0][0][i] + offset[1][0][i] + offset[2][0][i];
      in.read(bases, taps, v);
      if (Padding::BLANK) { LANES(i, line) v[i] = weight[0][0][i] * weight[1][0][i] * weight[2][0][i] != 0 ? v[i] : 0; }
    } else {
      float sum[RUN], value[RUN];
      LANES(i, line) sum[i] = 0;
      GPU_UNROLL for (int a = 0; a < (Rank > 2 ? TAPS : 1); a++)
        GPU_UNROLL for (int b = 0; b < (Rank > 1 ? TAPS : 1); b++)
          GPU_UNROLL for (int c = 0; c < TAPS; c++) {
            LANES(i, line) at[i] = offset[0][a][i] + offset[1][b][i] + offset[2][c][i];
            in.read(bases, taps, value);
            LANES(i, line) sum[i] = madd(weight[0][a][i] * weight[1][b][i] * weight[2][c][i], value[i], sum[i]);
          }
      LANES(i, line) v[i] = (V)sum[i];
    }
  }
};
