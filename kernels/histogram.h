// Histograms, for exact percentiles and for equalising. Counting is bound by one increment in shared memory for each
// voxel. The counts are whole numbers, so their order never shows.

// For rows of `gather` that write their own results.
struct NothingToMerge {
  typedef int State;
  static BOTH int merge(int, int) { return 0; }
};

// Each part counts its voxels into `Bins` counters of its own. `binner` gives a value's bin, or -1 for none.
template <int Bins, class Binner, class Out, class In> struct Tally : NothingToMerge {
  int shape[3], channels_per_group, parts, lines_per_part;
  Binner binner;
  Out out;
  In in;

  BOTH int add_up(Bases bases, int group, int part, int worker, int workers) const {
    SHARED u32 counts[Bins];
    for (int b = worker; b < Bins; b += workers) counts[b] = 0;
    await_workers();
    auto bin_of = binner.bind(bases, group);
    for (int c = group * channels_per_group; c < (group + 1) * channels_per_group; c++)
      for_each_run(shape, lines_per_part, part, worker, workers, [&](Line line) {
        line.c = c;
        float v[RUN];
        int bin[RUN], lowest = Bins, highest = -1;
        in.read(bases, line, v);
        REDUCE_LANES(i, line, reduction(min : lowest) reduction(max : highest)) {
          int b = bin[i] = bin_of(v[i]);
          lowest = b < lowest ? b : lowest, highest = b > highest ? b : highest;
        }
        if (highest < 0) return;
        if (lowest == highest) count_shared(counts + lowest, line.hi);  // the background, where all would queue up
        else LIVE_LANES(i, line) if (bin[i] >= 0) count_shared(counts + bin[i], 1);
      });
    await_workers();
    u32* own = out.template as<u32>(bases) + (i64)(group * parts + part) * Bins;
    for (int b = worker; b < Bins; b += workers) own[b] = counts[b];
    return 0;
  }

  BOTH void keep(Bases, int, int, int) const {}
};

// Adds up the histograms of `parts`, `stride` apart. Returns a function: the count up to and including a bin.
template <int Bins>
BOTH auto cumulated(const u32* counts, int parts, int stride, u64* memory, int worker, int workers) {
  constexpr int CHUNK = 64;
  u64 *within = memory, *before = memory + Bins;
  for (int b = worker; b < Bins; b += workers) within[b] = 0;
  for (int part = 0; part < parts; part++)
    for (int b = worker; b < Bins; b += workers) within[b] += counts[(i64)part * stride + b];
  await_workers();
  for (int chunk = worker; chunk < Bins / CHUNK; chunk += workers)
    for (int b = chunk * CHUNK + 1; b < (chunk + 1) * CHUNK; b++) within[b] += within[b - 1];
  await_workers();
  for (int chunk = worker; chunk < Bins / CHUNK; chunk += workers) {
    u64 sum = 0;
    for (int earlier = 0; earlier < chunk; earlier++) sum += within[earlier * CHUNK + CHUNK - 1];
    before[chunk] = sum;
  }
  await_workers();
  return [=](int b) { return b < 0 ? 0 : before[b / CHUNK] + within[b]; };
}

// A radix select finds several ranks at once, one digit of their keys in each round. Keys sort as their floats do.
BOTH u32 sorting_key(float x) { return bits_of(x) ^ ((u32)((int)bits_of(x) >> 31) | 0x80000000u); }
BOTH float from_sorting_key(u32 key) { return from_bits(key ^ ((u32)((int)~key >> 31) | 0x80000000u)); }

// The bits of a key found so far, and its rank among the keys that share them. Keys come in pairs, and a percentile
// lies `fraction` of the way from the first of its pair to the second.
struct SoughtKey {
  u64 rank;
  u32 bits;
  float fraction;
};

// Binner: the next digit, in the histogram of the first sought key whose `known` bits the value shares. NaN is in none.
template <int Ranks, int Digits, class Sought> struct NextDigit {
  static constexpr int RANKS = Ranks, DIGITS = Digits;
  u32 known;
  int shift;
  Sought sought;

  // Each key has its number in its lowest bits, which are never known. The least difference is therefore the number of
  // the first equal key, if there is one. A fold with no branch in it, so that the loop over lanes around it vectorises.
  template <int K> static BOTH u32 least_difference(const u32* numbered, u32 high) {
    if constexpr (K == Ranks - 1) return high ^ numbered[K];
    else return least(least_difference<K + 1>(numbered, high), high ^ numbered[K]);
  }

  BOTH auto bind(Bases bases, int group) const {
    const SoughtKey* keys = sought.template as<const SoughtKey>(bases) + group * Ranks;
    struct { u32 numbered[Ranks]; } found;
    UNROLL for (int k = 0; k < Ranks; k++) found.numbered[k] = (known ? keys[k].bits : 0) | k;
    return [found, known = known, shift = shift](float x) {
      u32 key = sorting_key(x), histogram = least_difference<0>(found.numbered, key & known);
      return (int)(histogram * Digits + ((key & ~known) >> shift)) | -((histogram >= Ranks) | (x != x));
    };
  }
};

// Takes each sought key one digit further. A part is one key. The first round counts the voxels, and so turns each of
// `shares` into a pair of ranks. Where there is no voxel, the keys come out as NaN.
template <class Digit, class Counts, class Out> struct FindDigit : NothingToMerge {
  static constexpr int RANKS = Digit::RANKS, DIGITS = Digit::DIGITS;
  double shares[RANKS / 2];
  int parts, counted_parts;
  Digit digit;
  Counts counts;
  Out out;

  BOTH int add_up(Bases bases, int group, int k, int worker, int workers) const {
    SHARED u64 memory[DIGITS + DIGITS / 64];
    const SoughtKey* keys = digit.sought.template as<const SoughtKey>(bases) + group * RANKS;
    SoughtKey key = {0, 0, 0};
    int histogram = 0;
    if (digit.known)
      for (key = keys[k]; keys[histogram].bits != key.bits;) histogram++;
    constexpr int STRIDE = RANKS * DIGITS;
    const u32* first = counts.template as<const u32>(bases) + (i64)group * counted_parts * STRIDE + histogram * DIGITS;
    auto up_to = cumulated<DIGITS>(first, counted_parts, STRIDE, memory, worker, workers);
    SoughtKey* next = out.template as<SoughtKey>(bases) + group * RANKS + k;
    u64 total = up_to(DIGITS - 1);
    if (!total) {
      if (worker == 0) *next = {0, ~0u, 0};
      return 0;
    }
    if (!digit.known) {
      double place = shares[k / 2] * (double)(total - 1);
      key.rank = least((u64)place + k % 2, total - 1), key.fraction = (float)(place - floored(place));
    }
    for (int b = worker; b < DIGITS; b += workers)
      if (up_to(b - 1) <= key.rank && key.rank < up_to(b))
        *next = {key.rank - up_to(b - 1), key.bits | (u32)b << digit.shift, key.fraction};
    return 0;
  }

  BOTH void keep(Bases, int, int, int) const {}
};

// The percentiles that were found. `step` is the number of keys for a channel, or 0 where one set serves all channels.
template <class Keys> struct FoundPercentiles {
  int step;
  Keys keys;

  BOTH float of(Bases bases, int c, int which) const {
    const SoughtKey* pair = keys.template as<const SoughtKey>(bases) + c * step + 2 * which;
    float below = from_sorting_key(pair[0].bits), above = from_sorting_key(pair[1].bits), fraction = pair[0].fraction;
    return fraction == 0 ? below : madd(fraction, above - below, below);
  }
};

template <class Found> struct Percentile {
  int which;
  Found found;
  BOTH float of(Bases bases, int c) const { return found.of(bases, c, which); }
};

// Binner: `count` equal bins over the volume's range, with edges rounded in R as NumPy's are. NaN is in none.
template <class R, class Statistics> struct EvenBins {
  typedef R Edge;
  int count;
  Statistics statistics;

  BOTH void range(Bases bases, R& low, R& width) const {
    auto s = statistics.of(bases, 0);
    bool spread = s.low < s.high;
    low = spread ? s.low : s.low == s.high ? s.low - (R)0.5 : 0;
    width = (spread ? s.high - low : 1) / count;
  }

  BOTH auto bind(Bases bases, int) const {
    R low, width;
    range(bases, low, width);
    return [low, width, last = count - 1](float x) {
      int bin = clamped((int)((x - low) / width), 0, last);
      bin += (x >= (bin + 1) * width + low) - (x < bin * width + low);
      return x == x ? clamped(bin, 0, last) : -1;
    };
  }
};

// Writes the cumulative histogram, stretched from its first entry and its last to `to` and `to + to_span`.
template <int Bins, class Counts, class Out> struct CumulativeLevels : NothingToMerge {
  int parts, counted_parts, count;
  float to, to_span;
  Counts counts;
  Out out;

  BOTH int add_up(Bases bases, int, int, int worker, int workers) const {
    SHARED u64 memory[Bins + Bins / 64];
    auto up_to = cumulated<Bins>(counts.template as<const u32>(bases), counted_parts, Bins, memory, worker, workers);
    u64 first = up_to(0), span = up_to(count - 1) - first;
    for (int b = worker; b < count; b += workers)
      out.template as<float>(bases)[b] = span ? (float)(up_to(b) - first) / (float)span * to_span + to : first * to;
    return 0;
  }

  BOTH void keep(Bases, int, int, int) const {}
};

// Straight lines through levels at the positions 0 to count - 1, and flat beyond them.
BOTH float between_levels(const float* levels, int count, float position) {
  position = clamped(position, 0.f, (float)(count - 1));
  int below = clamped((int)position, 0, count - 2);
  return madd(position - below, levels[below + 1] - levels[below], levels[below]);
}

// Map function: the level of each bin stands at its centre.
template <class Binner, class Levels> struct Equalize {
  Binner bins;
  Levels levels;

  BOTH auto bind(Bases bases, int) const {
    typename Binner::Edge low, width;
    bins.range(bases, low, width);
    const float* table = levels.template as<const float>(bases);
    return [table, low = (float)low, width = (float)width, count = bins.count](float x) {
      return between_levels(table, count, (x - low) / width - 0.5f);
    };
  }
};

// Map function: `count` levels at even steps over the volume's range, each as a share of that range.
template <int Most, class Statistics> struct BendRange {
  int count;
  float levels[Most];
  Statistics statistics;

  BOTH auto bind(Bases bases, int c) const {
    auto s = statistics.of(bases, c);
    float span = s.high - s.low, steps = span > 0 ? (count - 1) / span : 0;
    return [low = s.low, span, steps, count = count, table = &levels[0]](float x) {
      return between_levels(table, count, (x - low) * steps) * span + low;
    };
  }
};
