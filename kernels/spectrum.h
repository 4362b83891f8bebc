// Work on spectra that torch.fft has made. Filters are bound by memory bandwidth, and plane waves by their sines.

// The spectrum of a real volume of `size`. Only the first size[2] / 2 + 1 frequencies of the last axis are stored,
// because each of the others is the conjugate of its mirror image.
template <class Data> struct HalfSpectrum {
  int size[3];
  Data data;

  BOTH int stored() const { return size[2] / 2 + 1; }

  // Pairs of a real and an imaginary part.
  BOTH float* line(Bases bases, int c, int x, int y) const {
    return data.template as<float>(bases) + 2 * (((i64)c * size[0] + x) * size[1] + y) * stored();
  }

  BOTH int mirror(int axis, int k) const { return k ? size[axis] - k : 0; }

  // Where frequency k lies once the zero frequency has been moved to the middle.
  BOTH int centred(int axis, int k) const {
    int moved = k + size[axis] / 2;
    return moved < size[axis] ? moved : moved - size[axis];
  }

  BOTH void get(Bases bases, int c, const int* k, float& real, float& imaginary) const {
    bool is_stored = k[2] < stored();
    const float* at = is_stored ? line(bases, c, k[0], k[1]) + 2 * k[2]
                                : line(bases, c, mirror(0, k[0]), mirror(1, k[1])) + 2 * mirror(2, k[2]);
    real = at[0], imaginary = is_stored ? at[1] : -at[1];
  }
};

// A response gives the gain at a position in the centred spectrum. This one keeps a ball around the middle of the
// array. `reach` is the square of its diameter.
struct LowPass {
  double reach;
  BOTH float gain(const int* size, int x, int y, int z) const {
    double a = 2 * x + 1 - size[0], b = 2 * y + 1 - size[1], c = 2 * z + 1 - size[2];
    return a * a + b * b + c * c <= reach ? 1.f : 0.f;
  }
};

// Keeps the planes from `first` up to `end` of the last axis.
struct Band {
  int first, end;
  BOTH float gain(const int*, int, int, int z) const { return (z >= first) & (z < end) ? 1.f : 0.f; }
};

// Multiplies every `period`th plane of the last axis by `damped`, apart from those in the band `spared`.
template <class Spared> struct Comb {
  float period, damped;
  Spared spared;
  BOTH float gain(const int* size, int x, int y, int z) const {
    return (rounded(z / period) * period == (float)z) & (spared.gain(size, x, y, z) == 0) ? damped : 1.f;
  }
};

// Sink over the stored frequencies: writes `source` times a response to `target`, or `adds` it. The two may be one.
// The real part of a filtered image is what the mean of the gains at a frequency and at its mirror image gives.
template <class Response, class From, class To> struct FilterSpectrum {
  int shape[3], channels, adds;
  Response response;
  From source;
  To target;

  BOTH void run(Bases bases, int x, int y, int z) const {
    Line line = line_at(0, x, y, z, shape[2]);
    const From grid = source;
    const Response filter = response;
    float gain[RUN];
    int a = grid.centred(0, x), b = grid.centred(1, y);
    int mirror_a = grid.centred(0, grid.mirror(0, x)), mirror_b = grid.centred(1, grid.mirror(1, y));
    LANES(i, line) {
      float opposite = filter.gain(grid.size, mirror_a, mirror_b, grid.centred(2, grid.mirror(2, z + i)));
      gain[i] = 0.5f * (filter.gain(grid.size, a, b, grid.centred(2, z + i)) + opposite);
    }
    for (int c = 0; c < channels; c++) {
      const float* in = source.line(bases, c, x, y) + 2 * z;
      float* out = target.line(bases, c, x, y) + 2 * z;
      if (adds) { LIVE_LANES(i, line) out[2 * i] += gain[i] * in[2 * i], out[2 * i + 1] += gain[i] * in[2 * i + 1]; }
      else { LIVE_LANES(i, line) out[2 * i] = gain[i] * in[2 * i], out[2 * i + 1] = gain[i] * in[2 * i + 1]; }
    }
  }
};

// A node, read along its last axis: the magnitude at each frequency, or its logarithm.
template <bool Logarithm, class Spectrum> struct Magnitudes {
  Spectrum spectrum;

  template <class V> BOTH void read(Bases bases, const Line& line, V* v) const {
    int x = line.at[0], y = line.at[1], z = line.at[2], n = spectrum.size[2];
    Line stored = line, mirrored = line;
    stored.hi = mirrored.lo = clamped(spectrum.stored() - z, line.lo, line.hi);
    const float* own = spectrum.line(bases, line.c, x, y) + 2 * z;
    const float* other = spectrum.line(bases, line.c, spectrum.mirror(0, x), spectrum.mirror(1, y)) + 2 * (n - z);
    LIVE_LANES(i, stored) v[i] = own[2 * i] * own[2 * i] + own[2 * i + 1] * own[2 * i + 1];
    LIVE_LANES(i, mirrored) v[i] = other[-2 * i] * other[-2 * i] + other[1 - 2 * i] * other[1 - 2 * i];
    LIVE_LANES(i, line) v[i] = Logarithm ? logarithm(root(v[i]) + 1e-10f) : root(v[i]);
  }
};

// Up to Most frequencies, for each channel or for all (Groups = 1).
template <int Groups, int Most> struct Frequencies {
  static constexpr int MOST = Most;
  int size[3], count[Groups], at[Groups][Most][3];
  static BOTH int group(int c) { return Groups == 1 ? 0 : c; }
};

// Sink of shape (1, channels, 1): for each spike, what must be added to the spectrum to give it the magnitude
// exp(gain * level + offset) there. The phase stays.
template <int Groups, int Most, class Spikes, class Level, class Spectrum, class Out> struct SetSpikes {
  int shape[3];
  float gain[Groups][Most], offset[Groups][Most];
  Spikes spikes;
  Level level;
  Spectrum spectrum;
  Out out;

  BOTH void run(Bases bases, int, int c, int) const {
    float* added = out.template as<float>(bases) + 2 * Most * c;
    for (int g = spikes.group(c), j = 0; j < spikes.count[g]; j++) {
      float real, imaginary, wanted = exponential(madd(gain[g][j], level.of(bases, c), offset[g][j]));
      spectrum.get(bases, c, spikes.at[g][j], real, imaginary);
      float size = root(real * real + imaginary * imaginary);
      added[2 * j] = size > 0 ? real / size * (wanted - size) : wanted;
      added[2 * j + 1] = size > 0 ? imaginary / size * (wanted - size) : 0;
    }
  }
};

// Sink of shape (1, channels, 1): each spike adds `factor` times the spectrum's peak, which earlier spikes may raise.
template <class Spikes, class Peak, class Spectrum, class Out> struct AddSpikes {
  int shape[3];
  float factor;
  Spikes spikes;
  Peak peak;
  Spectrum spectrum;
  Out out;

  BOTH void run(Bases bases, int, int c, int) const {
    float *added = out.template as<float>(bases) + 2 * Spikes::MOST * c, highest = peak.of(bases, c);
    for (int g = spikes.group(c), j = 0; j < spikes.count[g]; j++) {
      float real, imaginary;
      const int* k = spikes.at[g][j];
      spectrum.get(bases, c, k, real, imaginary);
      added[2 * j] = factor * highest, added[2 * j + 1] = 0;
      for (int earlier = 0; earlier <= j; earlier++) {
        const int* other = spikes.at[g][earlier];
        if (other[0] == k[0] && other[1] == k[1] && other[2] == k[2]) real += added[2 * earlier];
      }
      highest = most(highest, root(real * real + imaginary * imaginary));
    }
  }
};

// A painter: adds the real part of the inverse transform of a few spikes, each of which is one plane wave.
template <class Spikes, class Added> struct PlaneWaves {
  Spikes spikes;
  Added added;

  template <class V> BOTH void paint(Bases bases, const Line& line, V* v) const {
    const float* amplitudes = added.template as<const float>(bases) + 2 * Spikes::MOST * line.c;
    float voxels = (float)spikes.size[0] * spikes.size[1] * spikes.size[2];
    for (int g = spikes.group(line.c), j = 0; j < spikes.count[g]; j++) {
      float real = amplitudes[2 * j] / voxels, imaginary = amplitudes[2 * j + 1] / voxels;
      double rate[3];  // in turns for each voxel
      UNROLL for (int d = 0; d < 3; d++) rate[d] = (double)spikes.at[g][j][d] / spikes.size[d];
      LANES(i, line) {
        double turns = madd(rate[0], (double)line.position(0, i),
                            madd(rate[1], (double)line.position(1, i), rate[2] * line.position(2, i)));
        float t = (float)(turns - rounded(turns)), from_quarter = 0.25f - absolute(t);
        float cosine = sine(6.28318531f * from_quarter), size = sine(6.28318531f * (0.25f - absolute(from_quarter)));
        v[i] += real * cosine - imaginary * (t < 0 ? -size : size);
      }
    }
  }
};
