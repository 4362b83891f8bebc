// The packed form of an image, which primitives/bricks.py describes. Reading it is bound by instructions, and not by
// bandwidth as a plain read is.

// A voxel's key is an int that sorts as its value does. The bits of a negative float sort backwards, so they are turned.
template <class Format> constexpr int TURNED_BITS = 0;
template <> constexpr int TURNED_BITS<Float32> = 0x7fffffff;
template <> constexpr int TURNED_BITS<Float16> = 0x7fff;
template <> constexpr int TURNED_BITS<BFloat16> = 0x7fff;
BOTH int turned(int bits, int which) { return bits ^ (bits >> 31 & which); }

// A voxel of 8 bytes has two keys, each in a plane of its own.
template <class Format> constexpr int KEYS = sizeof(typename Format::Stored) == 8 ? 2 : 1;

template <class Format> BOTH auto voxel_of(int key, int upper_key) {
  typedef typename Format::Stored T;
  if constexpr (sizeof(T) == 8) {
    union { int keys[2]; T voxel; } both = {{key, upper_key}};
    return both.voxel;
  } else if constexpr (TURNED_BITS<Format> == 0x7fffffff) return from_bits(turned(key, TURNED_BITS<Format>));
  else return (T)turned(key, TURNED_BITS<Format>);
}

// A directory entry. The brick's voxels have keys, or places in the palette, of `base` plus a code of `width` bits.
struct Brick {
  u32 base, bits;
  static BOTH Brick from(u64 entry) { return {(u32)entry, (u32)(entry >> 32)}; }
  BOTH u32 width() const { return bits & 63; }
  BOTH bool uses_palette() const { return bits & 64; }
  BOTH u32 offset() const { return bits >> 7; }
  BOTH u32 mask() const { return ~(u32)(~0ull << width()); }
};

// How an image of `size` is cut into `counts` bricks, whose sides are 1 << shifts except at its far faces.
struct BrickGrid {
  int size[3], shifts[3], counts[3];
  BOTH int side(int axis, int brick) const { return least(1 << shifts[axis], size[axis] - (brick << shifts[axis])); }
  BOTH int within(int axis, int position) const { return position & ((1 << shifts[axis]) - 1); }
  BOTH u32 number(int plane, int x, int y, int z) const { return ((plane * counts[0] + x) * counts[1] + y) * counts[2] + z; }
};

#ifdef __CUDACC__
BOTH u32 joined_bits(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }
BOTH u32 swap_if_zero(u32* slot, u32 value) { return atomicCAS(slot, 0u, value); }
BOTH void count_up(u32* counter) { atomicAdd(counter, 1u); }
#else
BOTH u32 joined_bits(u32 low, u32 high, u32 shift) { return (u32)(((u64)high << 32 | low) >> (shift & 31)); }
BOTH u32 swap_if_zero(u32* slot, u32 value) { return __sync_val_compare_and_swap(slot, 0u, value); }
BOTH void count_up(u32* counter) { __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }

typedef u32 Eight __attribute__((vector_size(32), aligned(1), may_alias));
constexpr Eight LANE_NUMBERS = {0, 1, 2, 3, 4, 5, 6, 7};

// Lane i is lane `order[i] % 16` of the two vectors end to end.
BOTH Eight shuffled(Eight first, Eight second, Eight order) {
#ifdef __clang__
  Eight lanes;
  for (int i = 0; i < 8; i++) lanes[i] = order[i] & 8 ? second[order[i] & 7] : first[order[i] & 7];
  return lanes;
#else
  return __builtin_shuffle(first, second, order);
#endif
}
#endif

// A source in the packed form, read from `origin` on. `directory` is in bytes from `data`, and offsets count in `unit`s.
// Places in the palette are clamped, so that a code which no writer would give still reads inside the image.
template <class Kinds, class Data, class Grid> struct Bricks {
  Data data;
  u32 directory, unit, last_in_palette;
  int kind, origin[3];
  Grid grid;

  BOTH Brick entry(const char* image, u32 number) const { return Brick::from(fetch((const u64*)(image + directory) + number)); }

  // Lane i's brick, and its voxel's number there. On a GPU, the lanes beyond the line repeat one at its end.
  template <bool AlongZ> BOTH u32 locate(int plane, const Line& line, int i, u32& voxel) const {
    int lane = ON_GPU ? clamped(i, line.lo, line.hi - 1) : i, at[3], which[3];
    UNROLL for (int d = 0; d < 3; d++) {
      at[d] = (d == 2) == AlongZ ? line.position(d, lane) : line.at[d];
      which[d] = at[d] >> grid.shifts[d];
    }
    u32 row = grid.within(0, at[0]) * grid.side(1, which[1]) + grid.within(1, at[1]);
    voxel = row * grid.side(2, which[2]) + grid.within(2, at[2]);
    return grid.number(plane, which[0], which[1], which[2]);
  }

  // A GPU reads every line this way, and the host those that run across z. The loads come in rounds, so that the lanes
  // wait for memory together. A GPU's run is too short to touch a third brick.
  template <bool AlongZ> BOTH void keys_by_lane(const char* image, int plane, const Line& line, int* keys) const {
    Brick bricks[RUN];
    u32 numbers[RUN], voxels[RUN];
    LANES(i, line) numbers[i] = locate<AlongZ>(plane, line, i, voxels[i]);
    Brick any = {0, 0};
    if constexpr (ON_GPU) {
      Brick first = entry(image, numbers[0]), last = entry(image, numbers[RUN - 1]);
      LANES(i, line) bricks[i] = i < RUN - 1 && numbers[i] == numbers[0] ? first : last;
      any.bits = first.bits | last.bits;
    } else LANES(i, line) any.bits |= (bricks[i] = entry(image, numbers[i])).bits;
    LANES(i, line) keys[i] = bricks[i].base;
    if (!any.width()) return;
    LANES(i, line) {
      u32 bit = voxels[i] * bricks[i].width();
      const u32* words = (const u32*)(image + (u64)bricks[i].offset() * unit) + (bit >> 5);
      keys[i] += joined_bits(fetch(words), fetch(words + 1), bit) & bricks[i].mask();
    }
    if (!any.uses_palette()) return;
    LANES(i, line) if (bricks[i].uses_palette()) keys[i] = fetch((const u32*)image + least((u32)keys[i], last_in_palette));
  }

#ifdef __CUDACC__
  BOTH void keys_along_z(const char* image, int plane, const Line& line, int* keys) const {
    keys_by_lane<true>(image, plane, line, keys);
  }
#else
  // Eight codes are never longer than one vector, so the host spreads them over its lanes with two shuffles.
  BOTH Eight eight_keys(const char* image, u32 column, u32 row, int z) const {
    int bz = z >> grid.shifts[2];
    Brick brick = entry(image, column + bz);
    Eight keys = Eight{} + brick.base;
    if (!brick.width()) return keys;
    u32 bit = (row * grid.side(2, bz) + grid.within(2, z)) * brick.width();
    const char* codes = image + (u64)brick.offset() * unit + (bit >> 3);
    __builtin_prefetch(codes + 128);  // bricks lie too far apart for the processor to guess this
    Eight words = *(const Eight*)codes, bits = LANE_NUMBERS * brick.width() + (bit & 7);
    Eight low = shuffled(words, words, bits >> 5), high = shuffled(words, words, (bits >> 5) + 1);
    keys += (low >> (bits & 31) | high << 1 << (~bits & 31)) & brick.mask();
    if (!brick.uses_palette()) return keys;
    keys = keys < last_in_palette ? keys : last_in_palette;
    const u32* palette = (const u32*)image;
    for (int i = 0; i < 8; i++) low[i] = palette[keys[i]];
    return low;
  }

  // The line need not start where eight codes do. Shifting it in memory would stall the load that follows.
  BOTH void keys_along_z(const char* image, int plane, const Line& line, int* __restrict__ keys) const {
    const int x = line.at[0], y = line.at[1], by = y >> grid.shifts[1], step = line.step[2];
    const u32 column = grid.number(plane, x >> grid.shifts[0], by, 0);
    const u32 row = grid.within(0, x) * grid.side(1, by) + grid.within(1, y);
    const int first = line.position(2, line.lo), last = line.position(2, line.hi - 1) & ~7;
    const Eight order = LANE_NUMBERS * step + (first & 7);
    int z = first & ~7;
    Eight now = eight_keys(image, column, row, z), next = now;
    for (int i = line.lo; i < line.hi; i += 8, now = next) {
      if (z != last) next = eight_keys(image, column, row, z += 8 * step);
      *(Eight*)(keys + i) = shuffled(now, next, order);
    }
  }
#endif

  template <class V> BOTH void read(Bases bases, Line line, V* __restrict__ v) const {
    if (line.lo >= line.hi) return;
    UNROLL for (int d = 0; d < 3; d++) line.at[d] += origin[d];
    const char* image = opaque(data.template as<const char>(bases));
    Kinds::pick(kind, [&](auto format) {
      typedef decltype(format) Format;
      int keys[KEYS<Format>][RUN + 8 * !ON_GPU];
      UNROLL for (int half = 0; half < KEYS<Format>; half++) {
        int plane = line.c * KEYS<Format> + half;
        if (line.step[2]) keys_along_z(image, plane, line, keys[half]);
        else keys_by_lane<false>(image, plane, line, keys[half]);
      }
      LANES(i, line) v[i] = (V)format.decode(voxel_of<Format>(keys[0][i], keys[KEYS<Format> - 1][i]));
    });
  }
};

template <class Kinds, class Data, class Grid> constexpr bool IS_PLAIN<Bricks<Kinds, Data, Grid>> = true;
template <class Kinds, class Data, class Grid> constexpr bool IS_PLAIN<Remap<Bricks<Kinds, Data, Grid>>> = true;

// Sink that copies a box of whole bricks into a packed image of its own, with a slot of `slot` bytes for each.
// Its shape is (planes * bricks along x, bricks along y * z, a few runs), and the runs of a brick take turns on it.
template <class Grid, class Data, class Out> struct CopyBricks {
  int shape[3], first[3], counts[3];
  u32 directory, unit, first_slot, slot;
  Grid grid;
  Data data;
  Out out;

  struct alignas(16) Piece { u32 words[4]; };

  BOTH void run(Bases bases, int x, int y, int z) const {
    u32 workers = (shape[2] + RUN - 1) / RUN, worker = z / RUN, number = x * shape[1] + y;
    const char* image = data.template as<const char>(bases);
    char* copy = out.template as<char>(bases);
    for (u32 i = number * workers + worker; i < directory / 16; i += shape[0] * shape[1] * workers)
      ((Piece*)copy)[i] = ((const Piece*)image)[i];  // the palette
    int bx = first[0] + x % counts[0], by = first[1] + y / counts[2], bz = first[2] + y % counts[2];
    Brick brick = Brick::from(fetch((const u64*)(image + directory) + grid.number(x / counts[0], bx, by, bz)));
    if (worker == 0) ((Brick*)(copy + directory))[number] = {brick.base, (brick.bits & 127) | (first_slot + number) << 7};
    const Piece* from = (const Piece*)(image + (u64)brick.offset() * unit);
    Piece* to = (Piece*)(copy + (u64)(first_slot + number) * slot);
    u32 bits = grid.side(0, bx) * grid.side(1, by) * grid.side(2, bz) * brick.width();
    for (u32 i = worker; i * 128 < bits; i += workers) to[i] = from[i];
  }
};

// The distinct keys of each plane, in a hash table of 1 << shift slots with their count after it. A slot holds a key
// with its sign bit turned, or 0. A plane with more than `limit` keys gets no palette, and is not counted further.
template <class Data> struct KeyTables {
  u32 shift, limit;
  Data data;

  BOTH u32* table(Bases bases, int plane) const { return data.template as<u32>(bases) + (i64)plane * ((1 << shift) + 1); }
  BOTH bool is_full(const volatile u32* slots) const { return slots[1 << shift] > limit; }
  BOTH u32 home(u32 stored) const { return stored * 0x9e3779b1u >> (32 - shift); }
  BOTH u32 after(u32 at) const { return (at + 1) & ((1u << shift) - 1); }

  BOTH void insert(u32* slots, int key) const {
    u32 stored = key ^ 0x80000000u;
    if (!stored) ((volatile u32*)slots)[1 << shift] = limit + 1;  // one kind of NaN looks like an empty slot
    for (u32 at = home(stored), held; (held = ((volatile u32*)slots)[at]) != stored && !is_full(slots); at = after(at)) {
      if (!held && !(held = swap_if_zero(slots + at, stored))) return count_up(slots + (1 << shift));
      if (held == stored) return;
    }
  }

  BOTH u32 find(const u32* slots, int key) const {
    u32 stored = key ^ 0x80000000u, at = home(stored);
    while (fetch(slots + at) != stored) at = after(at);
    return at;
  }
};

// One brick of a plain image. The format is data here, so that one kernel packs every type. Keys are extended to the
// sign bit where they are `spare_bits` short of it.
struct PlainBrick {
  const char* corner;
  i64 strides[2];
  int sides[3], item_size, spare_bits, turned_bits;

  template <class T, int Step = 1> static BOTH void load(const char* from, int count, int* keys) {
    if (!ON_GPU && count == 8) { for (int i = 0; i < 8; i++) keys[i] = ((const T*)from)[i * Step]; }
    else GPU_UNROLL for (int i = 0; i < 8; i++) keys[i] = fetch((const T*)from + least(i, count - 1) * Step);
  }

  // Calls `body(keys, count)` for up to eight voxels at a time, in the order of the codes. Spare lanes repeat a key.
  template <class Body> BOTH void each(Body body) const {
    for (int x = 0; x < sides[0]; x++)
      for (int y = 0; y < sides[1]; y++)
        for (int z = 0; z < sides[2]; z += 8) {
          const char* from = corner + x * strides[0] + y * strides[1] + z * item_size;
          int keys[8], count = least(8, sides[2] - z);
          if (item_size == 1) load<u8>(from, count, keys);
          else if (item_size == 2) load<u16>(from, count, keys);
          else if (item_size == 4) load<int>(from, count, keys);
          else load<int, 2>(from, count, keys);
          GPU_UNROLL for (int i = 0; i < 8; i++) keys[i] = turned((int)((u32)keys[i] << spare_bits) >> spare_bits, turned_bits);
          body(keys, count);
        }
  }

#ifdef __CUDACC__
  BOTH PlainBrick without_repeats() const { return *this; }
#else
  // Most bricks of a scan hold one value. The host finds out quickly whether all rows of a cube have the same bytes.
  template <int Words> BOTH bool repeats_its_first_row() const {
    typedef u64 Word __attribute__((aligned(1), may_alias));
    u64 differences = 0;
    for (int x = 0; x < 8 && !differences; x++)
      for (int y = 0; y < 8; y++)
        for (int i = 0; i < Words; i++)
          differences |= ((const Word*)(corner + x * strides[0] + y * strides[1]))[i] ^ ((const Word*)corner)[i];
    return !differences;
  }

  // As little of the brick as has all of its keys.
  BOTH PlainBrick without_repeats() const {
    PlainBrick part = *this;
    if (sides[0] != 8 || sides[1] != 8 || sides[2] != 8 || item_size > 4) return part;
    if (item_size == 1 ? repeats_its_first_row<1>() : item_size == 2 ? repeats_its_first_row<2>() : repeats_its_first_row<4>())
      part.sides[0] = part.sides[1] = 1;
    return part;
  }
#endif
};

// A plain image in row-major order.
template <class Data, class Grid> struct PlainBricks {
  Data data;
  int item_size, spare_bits, turned_bits;
  Grid grid;

  BOTH int plane(u32 number) const { return number / grid.number(1, 0, 0, 0); }

  BOTH PlainBrick brick(Bases bases, u32 number) const {
    int z = number % grid.counts[2], y = number / grid.counts[2] % grid.counts[1];
    int x = number / grid.counts[2] / grid.counts[1] % grid.counts[0], halves = item_size == 8 ? 2 : 1;
    i64 line = (i64)grid.size[2] * item_size, slice = line * grid.size[1];
    const char* corner = data.template as<const char>(bases) + plane(number) % halves * 4 + (z << grid.shifts[2]) * item_size;
    corner += ((i64)(plane(number) / halves) * grid.size[0] + (x << grid.shifts[0])) * slice + (y << grid.shifts[1]) * line;
    return {corner, {slice, line}, {grid.side(0, x), grid.side(1, y), grid.side(2, z)}, item_size, spare_bits, turned_bits};
  }
};

// The first of the two sinks that pack, each with a run for each of `count` bricks. It writes a brick's least and
// greatest key and its number of voxels, and notes its keys for the palette unless they are all the same.
template <class In, class Tables, class Out> struct MeasureBricks {
  int shape[3], count;
  In in;
  Tables tables;
  Out out;

  BOTH void run(Bases bases, int x, int y, int) const {
    int number = x * shape[1] + y, lows[8], highs[8];
    if (number >= count) return;
    const PlainBrick whole = in.brick(bases, number), brick = whole.without_repeats();
    GPU_UNROLL for (int i = 0; i < 8; i++) lows[i] = 0x7fffffff, highs[i] = -0x7fffffff - 1;
    brick.each([&](const int* keys, int) {
      GPU_UNROLL for (int i = 0; i < 8; i++) lows[i] = least(lows[i], keys[i]), highs[i] = most(highs[i], keys[i]);
    });
    int low = lows[0], high = highs[0];
    GPU_UNROLL for (int i = 1; i < 8; i++) low = least(low, lows[i]), high = most(high, highs[i]);
    int* found = out.template as<int>(bases) + 3 * number;
    found[0] = low, found[1] = high, found[2] = whole.sides[0] * whole.sides[1] * whole.sides[2];
    if (low == high || !tables.limit) return;
    u32* slots = tables.table(bases, in.plane(number));
    if (tables.is_full(slots)) return;
    brick.each([&](const int* keys, int) { GPU_UNROLL for (int i = 0; i < 8; i++) tables.insert(slots, keys[i]); });
  }
};

// The second writes the packed image, for which Python has worked out the directory and the palette.
// `places` lies like the tables, and holds each key's place in the palette.
template <class In, class Tables, class Places, class Entries, class Palette, class Out> struct WriteBricks {
  int shape[3], count, palette_length;
  u32 directory, unit;
  In in;
  Tables tables;
  Places places;
  Entries entries;
  Palette palette;
  Out out;

  BOTH void run(Bases bases, int x, int y, int) const {
    int number = x * shape[1] + y;
    if (number >= count) return;
    char* image = out.template as<char>(bases);
    for (int i = number; i < palette_length; i += count) ((u32*)image)[i] = palette.template as<const u32>(bases)[i];
    const Brick brick = ((Brick*)(image + directory))[number] = entries.template as<const Brick>(bases)[number];
    if (!brick.width()) return;
    const Tables own = tables;  // so that no store below can seem to change it
    const u32 *slots = own.table(bases, in.plane(number)), *place = places.table(bases, in.plane(number));
    u32 *to = (u32*)(image + (u64)brick.offset() * unit), held = 0;
    u64 pending = 0;
    in.brick(bases, number).each([&](const int* keys, int live) {
      GPU_UNROLL for (int i = 0; i < 8; i++) {
        if (i >= live) break;
        u32 code = (brick.uses_palette() ? fetch(place + own.find(slots, keys[i])) : keys[i]) - brick.base;
        pending |= (u64)code << held, held += brick.width();
        if (!ON_GPU || held >= 32) *to = (u32)pending;  // the host would mispredict this branch
        to += held >> 5, pending >>= held & 32, held &= 31;
      }
    });
    if (held) *to = (u32)pending;
  }
};
