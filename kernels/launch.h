// Sinks and the two entry points: `sweep` calls a sink's `run` for every run of its `shape`, and `gather` runs a
// Reduce. `table` has one row of parameters per sample; on the host, (x, y, z) is the largest shape among them.

// Writes an expression, evaluated in V, to memory. `strides` are in elements, channel first.
template <class Format, class V, bool Transposes, class Out, class In> struct Store {
  int shape[3], channels;
  i64 strides[4];
  Out out;
  In in;

  typedef typename Format::Stored T;
  struct alignas((ON_GPU ? RUN : 1) * sizeof(T)) Packed { T lanes[RUN]; };

  // A host that transposes writes this many lines together, so that it fills each cache line at one go.
  static constexpr int TILE = Transposes && !ON_GPU ? 16 : 1;

  BOTH void write(T* to, const Line& line, const V* v) const {
    i64 step = strides[3];
    bool large = strides[0] * (i64)sizeof(T) > 2 << 20;
    if (ON_GPU && step == 1 && line.hi == RUN && (u64)to % sizeof(Packed) == 0) {
      Packed packed;
      LANES(i, line) packed.lanes[i] = Format::encode(v[i]);
      *(Packed*)to = packed;
    } else if (!ON_GPU && step == 1 && large && ((u64)to | line.hi * sizeof(T)) % 64 == 0) {
      alignas(64) T lanes[RUN];
      LANES(i, line) lanes[i] = Format::encode(v[i]);
      stream_out(to, lanes, line.hi * sizeof(T));
    } else if (!ON_GPU && step == 1) { LIVE_LANES(i, line) to[i] = Format::encode(v[i]); }
    else { LIVE_LANES(i, line) to[i * step] = Format::encode(v[i]); }
  }

  template <bool Single = false> BOTH void run(Bases bases, int x, int y, int z) const {
    int first = y - y % TILE;
    bool tiled = TILE > 1 && strides[3] != 1 && strides[2] == 1 && first + TILE <= shape[1];
    if (tiled && y != first) return;
    T* to = out.template as<T>(bases) + (u32)x * strides[1] + (u32)y * strides[2] + (u32)z * strides[3];
    Line line = line_at(0, x, y, z, shape[2]);
    Kept<In, !Single> input = in;
    for (int count = Single ? 1 : channels; line.c < count; line.c++, to += strides[0]) {
      V v[TILE][RUN];
      if (ON_GPU) { LANES(i, line) v[0][i] = 0; }
      for (int j = 0; j < (tiled ? TILE : 1); j++) line.at[1] = y + j, input.read(bases, line, v[j]);
      if (!tiled) write(to, line, v[0]);
      else LIVE_LANES(i, line) for (int j = 0; j < TILE; j++) to[i * strides[3] + j] = Format::encode(v[j][i]);
    }
  }
};

template <class Sink> BOTH bool covers(const Sink& sink, int x, int y, int z) {
  return (x < sink.shape[0]) & (y < sink.shape[1]) & (z < sink.shape[2]);
}

template <class Sink> BOTH void visit(const Sink& sink, Bases bases, int x, int y, int z) {
  if (covers(sink, x, y, z)) sink.run(bases, x, y, z);
}

// A Store of one channel. Without the loop, a GPU needs fewer registers, and so keeps more threads in flight.
template <class Sink> struct OneChannel { Sink sink; };

template <class Sink> BOTH void visit(const OneChannel<Sink>& one, Bases bases, int x, int y, int z) {
  if (covers(one.sink, x, y, z)) one.sink.template run<true>(bases, x, y, z);
}

// Several keys in one launch.
template <class First, class Second> struct Both {
  First first;
  Second second;
};

template <class First, class Second> BOTH void visit(const Both<First, Second>& both, Bases bases, int x, int y, int z) {
  visit(both.first, bases, x, y, z);
  visit(both.second, bases, x, y, z);
}

// One row of the table. It is aligned so that a GPU can fetch four parameters at once.
template <class Root> struct alignas(16) Aligned { Root root; };

#ifdef __CUDACC__
enum { GATHER_THREADS = 256 };

template <class Row> BOTH const Row& own_row(const Aligned<Row>* table) {
  return *(const Row*)__builtin_assume_aligned(table + blockIdx.z, 16);
}

// The grid's first axis counts blocks along z, of which there are `pieces`, and then along y. See backend/grids.py.
template <class Row> BOTH void sweep(const Aligned<Row>* __restrict__ table, u32 pieces, u32 factor, u32 shift, Bases bases) {
  u32 y = (u32)((u64)blockIdx.x * factor >> shift), z = blockIdx.x - y * pieces;
  visit(own_row(table), bases, blockIdx.y * blockDim.z + threadIdx.z, y * blockDim.y + threadIdx.y,
        (z * blockDim.x + threadIdx.x) * RUN);
}

// A block takes one part of one group.
template <class Row> BOTH void gather(const Aligned<Row>* __restrict__ table, int, int, int, Bases bases) {
  __shared__ typename Row::State states[GATHER_THREADS];
  const Row& row = own_row(table);
  int part = blockIdx.x, group = blockIdx.y, worker = threadIdx.x;
  if (part >= row.parts) return;
  states[worker] = row.add_up(bases, group, part, worker, GATHER_THREADS);
  for (int half = GATHER_THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (worker < half) states[worker] = Row::merge(states[worker], states[worker + half]);
  }
  if (worker == 0) row.keep(bases, group, part, states[0]);
}
#else
// Threads share a launch by taking tasks from `next`.
BOTH i64 take(i64* next) { return __atomic_fetch_add(next, 1, __ATOMIC_RELAXED); }

template <class Row> BOTH void sweep(const Aligned<Row>* table, i64 rows, i64* next, int x, int y, int z, Bases bases) {
  constexpr i64 RUNS = 256;
  i64 per_line = (z + RUN - 1) / RUN, runs = per_line * x * y, tasks = (runs + RUNS - 1) / RUNS;
  for (i64 task; (task = take(next)) < rows * tasks;) {
    const Row row = table[task / tasks].root;
    i64 first = task % tasks * RUNS;
    int a = (int)(first / per_line / y), b = (int)(first / per_line % y), c = (int)(first % per_line);
    for (i64 left = least(RUNS, runs - first); left > 0; left--) {
      visit(row, bases, a, b, c * RUN);
      if (++c == per_line) c = 0, b++;
      if (b == y) b = 0, a++;
    }
  }
}

template <class Row> BOTH void gather(const Aligned<Row>* table, i64 rows, i64* next, int groups, int parts, int, Bases bases) {
  for (i64 task; (task = take(next)) < rows * groups * parts;) {
    const Row row = table[task / parts / groups].root;
    int group = (int)(task / parts % groups), part = (int)(task % parts);
    if (part < row.parts) row.keep(bases, group, part, row.add_up(bases, group, part, 0, 1));
  }
}
#endif
