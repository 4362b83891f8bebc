// Functions for Map and Zip that bring scans onto one scale of values. All ride along with a read.

// Zip function: NaN, which percentiles leave out, where the mask is 0.
struct BlankOutside {
  BOTH auto bind(Bases, int) const {
    return [](float x, float mask) { return mask != 0 ? x : from_bits(0x7fc00000u); };
  }
};

// Straight lines that take each of N percentiles to its landmark, and go on beyond the first and the last.
// Between two percentiles that all but coincide, the line is flat. Where none was found, values stay as they are.
template <int N, class Percentiles> struct ToLandmarks {
  float landmarks[N];
  Percentiles percentiles;

  struct Lines {
    float from[N - 1], to[N - 1], slope[N - 1];

    // A fold, so that the loop over lanes around it vectorises.
    template <int K = N - 2> BOTH float operator()(float x) const {
      float on_line = madd(slope[K], x - from[K], to[K]);
      if constexpr (K == 0) return on_line;
      else {
        float below = operator()<K - 1>(x);
        return x >= from[K] ? on_line : below;
      }
    }
  };

  BOTH Lines bind(Bases bases, int c) const {
    Lines lines;
    float next = percentiles.of(bases, c, 0);
    UNROLL for (int k = 0; k < N - 1; k++) {
      lines.from[k] = next, lines.to[k] = landmarks[k], next = percentiles.of(bases, c, k + 1);
      float width = next - lines.from[k];
      lines.slope[k] = width < 1e-5f ? 0 : (landmarks[k + 1] - landmarks[k]) / width;
    }
    if (next != next) lines.from[0] = lines.to[0] = 0, lines.slope[0] = 1;
    return lines;
  }
};
