// Runs a grid on the CPU, one block after another, and checks each load and store against the live allocations.
// Each thread of a block is a coroutine, which runs until it ends or comes to a barrier.
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <vector>

typedef unsigned long long Word;
struct Triple { unsigned x, y, z; };
struct Entry {  // as in prelude.h
  long long parameters;
  void (*call)(const long long* arguments);
  Word image_start, image_end;
};
extern "C" { Triple threadIdx, blockIdx, blockDim, gridDim; }

namespace {
enum { WARP = 32, MOST_THREADS = 1024, STACK_BYTES = (64 << 10) + 192 };  // an odd size spreads the stacks over the cache
enum State { NEW, AT_BLOCK_BARRIER, AT_WARP_BARRIER, READY, DONE };
enum Stray { NONE, READ, WRITE, MISALIGNED };

struct Thread {
  void *beginning[5], *paused[5];
  State state;
  Triple index;
  Word offered;  // to a shuffle
} threads[MOST_THREADS], *running;
alignas(16) char stacks[MOST_THREADS][STACK_BYTES];
void* scheduler[5];
const Entry* entry;
const long long* arguments;
Word argument_bytes, stray, stray_address;

// The lowest address that this launch has read or written in an allocation, and the end of the highest.
struct Range { Word start = ~0ull, end = 0; };
struct Allocation { Word start, end; Range touched[2]; };
std::map<Word, Allocation> allocations;
std::vector<Allocation*> in_use;

// The built-in jumps are far quicker than swapcontext, which makes a system call. With `noipa`, callers do not count on
// registers that the other side of a jump may have changed.
[[noreturn]] __attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void pause(State state) {
  running->state = state;
  if (!__builtin_setjmp(running->paused)) jump(scheduler);
}

__attribute__((noipa)) void resume(Thread& thread) {
  running = &thread, threadIdx = thread.index;
  if (!__builtin_setjmp(scheduler)) jump(thread.state == NEW ? thread.beginning : thread.paused);
}

void live() {
  if (__builtin_setjmp(running->beginning)) entry->call(arguments), running->state = DONE;
  jump(scheduler);
}

__attribute__((noipa)) void give_stack(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index], context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, live, 0);
  running = threads + index;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void run_warp(Thread* first, Thread* end) {
  for (bool again = true; again && !stray;) {
    again = false;
    for (Thread* thread = first; thread < end && !stray; thread++) {
      if (thread->state != DONE && thread->state != AT_BLOCK_BARRIER) resume(*thread);
      again |= thread->state == AT_WARP_BARRIER;
    }
  }
}

void run_block(int count) {
  for (int i = 0; i < count; i++) threads[i].state = NEW;
  for (bool again = true; again && !stray;) {
    for (int i = 0; i < count; i += WARP) run_warp(threads + i, threads + std::min(i + WARP, count));
    again = false;
    for (int i = 0; i < count; i++)
      if (threads[i].state == AT_BLOCK_BARRIER) threads[i].state = READY, again = true;
  }
}

// Ends the launch before the access is made, so that a stray write cannot damage the test's own process.
[[noreturn]] void fail(Stray kind, Word address) {
  stray = kind, stray_address = address;
  jump(scheduler);
}

inline bool within(Word address, const void* start, Word size) { return address - (Word)start < size; }

__attribute__((noinline)) void touch_elsewhere(Word address, Word size, bool writes) {
  if (entry->image_start <= address && address < entry->image_end) return;
  for (const Triple* builtin : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    if (within(address, builtin, sizeof(Triple))) return;
  if (within(address, arguments, argument_bytes)) return;
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin() || address + size > (--after)->second.end) fail(writes ? WRITE : READ, address);
  after->second.touched[writes] = {address, address + size};
  in_use.push_back(&after->second);
}

inline void touch(Word address, Word size, bool writes, Word alignment) {
  if (within(address, stacks, sizeof(stacks))) return;
  if (address % alignment) fail(MISALIGNED, address);
  for (Allocation* allocation : in_use)
    if (allocation->start <= address && address + size <= allocation->end) {
      Range& range = allocation->touched[writes];
      range = {std::min(range.start, address), std::max(range.end, address + size)};
      return;
    }
  touch_elsewhere(address, size, writes);
}
}  // namespace

extern "C" {
// The compiler also calls the hooks for 16 bytes where it knows only that they are aligned to 8.
#define HOOKS(size, alignment) \
  void __asan_load##size##_noabort(Word address) { touch(address, size, false, alignment); } \
  void __asan_store##size##_noabort(Word address) { touch(address, size, true, alignment); }
HOOKS(1, 1) HOOKS(2, 2) HOOKS(4, 4) HOOKS(8, 8) HOOKS(16, 8)
void __asan_loadN_noabort(Word address, Word size) { touch(address, size, false, 1); }
void __asan_storeN_noabort(Word address, Word size) { touch(address, size, true, 1); }
void __asan_handle_no_return() {}

void __syncthreads() { pause(AT_BLOCK_BARRIER); }
void __syncwarp(unsigned) { pause(AT_WARP_BARRIER); }

// The bits of `lane`, or if that is negative, of the lane that `offset` and `flip` lead to.
Word stand_in_shuffle(Word bits, int lane, int offset, int flip) {
  Thread* self = running;
  int own = (self - threads) % WARP, from = lane < 0 ? (own + offset) ^ flip : lane;
  self->offered = bits;
  pause(AT_WARP_BARRIER);
  if (from < WARP) bits = self[from - own].offered;
  pause(AT_WARP_BARRIER);
  return bits;
}

// What overlaps has been freed, even if Python has not said so yet.
void allow(Word start, Word end) {
  allocations.erase(allocations.lower_bound(start), allocations.lower_bound(end));
  allocations[start] = {start, end};
}
void forbid(Word start) { allocations.erase(start); }

// Takes the grid, the block and the kernel's arguments. Gives the kind of stray access, its address, a count, and for
// each range that was touched: the start of its allocation, whether it was written, its start and its end.
const Word* launch(const Entry* kernel, const long long* numbers) {
  static int with_stacks;
  static std::vector<Word> log;
  auto triple = [](Word x, Word y, Word z) { return Triple{(unsigned)x, (unsigned)y, (unsigned)z}; };
  auto position = [&](Word i, Triple size) { return triple(i % size.x, i / size.x % size.y, i / size.x / size.y); };
  gridDim = triple(numbers[0], numbers[1], numbers[2]), blockDim = triple(numbers[3], numbers[4], numbers[5]);
  entry = kernel, arguments = numbers + 6, argument_bytes = 8 * kernel->parameters, stray = NONE;
  int count = blockDim.x * blockDim.y * blockDim.z;
  while (with_stacks < count) give_stack(with_stacks++);
  for (int i = 0; i < count; i++) threads[i].index = position(i, blockDim);
  for (Word i = 0; i < (Word)gridDim.x * gridDim.y * gridDim.z && !stray; i++)
    blockIdx = position(i, gridDim), run_block(count);

  log = {stray, stray_address, 0};
  for (Allocation* allocation : in_use)
    for (bool writes : {false, true}) {
      Range& range = allocation->touched[writes];
      if (range.end) log.insert(log.end(), {allocation->start, writes, range.start, range.end}), log[2]++;
      range = {};
    }
  in_use.clear();
  return log.data();
}
}
