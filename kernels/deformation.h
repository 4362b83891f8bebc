// Parts of warps that follow ITK's rules. They read next to no memory, so arithmetic bounds them.

// A painter: puts `fill` where the locator points outside the faces of the edge voxels. The locator's positions are
// `lead` voxels ahead of the true ones.
template <class Locator, class Fill> struct FillBeyondFaces {
  int size[3];
  float lead;
  Locator locator;
  Fill fill;

  template <class V> BOTH void paint(Bases bases, const Line& line, V* v) const {
    typedef typename Locator::Coordinate R;
    R x[3][RUN], low = lead - (R)0.5, a = size[0] + low, b = size[1] + low, c = size[2] + low;
    locator.locate(bases, line, x);
    V outside = (V)fill.of(bases, line.c);
    LANES(i, line) {
      bool inside = (least(x[0][i], least(x[1][i], x[2][i])) >= low) & (x[0][i] < a) & (x[1][i] < b) & (x[2][i] < c);
      v[i] = inside ? v[i] : outside;
    }
  }
};

// The weight of a control point at this distance, in units of the distance between control points.
BOTH float cubic_b_spline(float distance) {
  float outer = most(2 - absolute(distance), 0.f), inner = most(1 - absolute(distance), 0.f);
  return (outer * outer * outer - 4 * inner * inner * inner) * (1.f / 6);
}

// A locator: position p reads p + lead + a cubic B-spline, in which p lies at control point scale * p + shift.
// `points` holds count[0] x count[1] x count[2] displacements of three floats each, in voxels.
template <class Points> struct SplineMap {
  typedef float Coordinate;
  int count[3];
  float scale[3], shift[3], lead;
  Points points;

  BOTH float place(int axis, int position) const { return madd(scale[axis], (float)position, shift[axis]); }

  // The two axes across the line are summed once for all its lanes, so a lane needs only the sum along it.
  template <int Along> BOTH void displace(Bases bases, const Line& line, float (*x)[RUN]) const {
    constexpr int B = Along == 0 ? 1 : 0, C = Along == 2 ? 1 : 2;
    const int strides[3] = {3 * count[1] * count[2], 3 * count[2], 3};
    float at_b = place(B, line.at[B]), at_c = place(C, line.at[C]), weight_b[4], weight_c[4];
    int b = clamped((int)at_b - 1, 0, count[B] - 4), c = clamped((int)at_c - 1, 0, count[C] - 4);
    UNROLL for (int t = 0; t < 4; t++)
      weight_b[t] = cubic_b_spline(at_b - (b + t)), weight_c[t] = cubic_b_spline(at_c - (c + t));
    float one_end = place(Along, line.position(Along, line.lo)), other = place(Along, line.position(Along, line.hi - 1));
    int first = most((int)least(one_end, other) - 1, 0), last = least((int)most(one_end, other) + 2, count[Along] - 1);
    for (int a = first; a <= last; a++) {
      const float* corner = points.template as<const float>(bases) + a * strides[Along] + b * strides[B] + c * strides[C];
      float sum[3] = {0, 0, 0};
      for (int s = 0; s < 4; s++)
        UNROLL for (int t = 0; t < 4; t++)
          UNROLL for (int d = 0; d < 3; d++)
            sum[d] = madd(weight_b[s] * weight_c[t], fetch(corner + s * strides[B] + t * strides[C] + d), sum[d]);
      LANES(i, line) {
        float weight = cubic_b_spline(place(Along, line.position(Along, i)) - a);
        UNROLL for (int d = 0; d < 3; d++) x[d][i] = madd(weight, sum[d], x[d][i]);
      }
    }
  }

  BOTH void locate(Bases bases, const Line& line, float (*x)[RUN]) const {
    UNROLL for (int d = 0; d < 3; d++) LANES(i, line) x[d][i] = lead;
    if (line.step[0]) displace<0>(bases, line, x);
    else if (line.step[1]) displace<1>(bases, line, x);
    else displace<2>(bases, line, x);
    UNROLL for (int d = 0; d < 3; d++) LANES(i, line) x[d][i] += (float)line.position(d, i);
  }
};
