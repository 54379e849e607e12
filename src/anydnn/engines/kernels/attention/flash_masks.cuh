// What hides a key from a query: the lengths, causality and the window; the mask; and dropout.
//
// Where a tile is `Transposed`, its rows are keys and its columns are queries.
#pragma once
#include "flash_tile.cuh"

// Of a lane's elements in one row, a bit for each that lies before `column`.
template <int Step>
inline unsigned bits_before(int column) {
  static_assert(Step <= 128);
  const int past = min(max(column - own_column(), 0), Step);
  return (1ull << past / 8 * 2 + min(past % 8, 2)) - 1;
}

// What the queries of one batch item see, by tiles.
struct TileSight : Sight<int> {
  TileSight(const Geometry& g, const char* lengths, int b)
      : Sight(g.visibility, g.queries, g.keys, lengths, b) {}

  // The tiles of `step` keys of which `rows` queries from i on see any.
  Span key_tiles(int i, int rows, int step) const {
    return {start(i) / step, tiles_of(stop(min(i + rows, queries) - 1), step)};
  }

  Span query_tiles(int j, int rows, int step) const {
    if (j >= length) return {0, 0};
    return {first_query(j) / step, tiles_of(stop_query(min(j + rows, length) - 1), step)};
  }

  // Sets to `value` what is not seen in the tile of scores that starts at query i and key j.
  template <class F, bool Transposed>
  void hide(float (&values)[F::kStep / 2], float value, int i, int j) const {
    const bool is_whole = Transposed
                              ? i >= first_query(j + F::kRows - 1) && i + F::kStep <= stop_query(j)
                              : j >= start(i + F::kRows - 1) && j + F::kStep <= stop(i);
    if (is_whole) return;
    unsigned seen[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = (Transposed ? j : i) + own_row(r);
      const int from = Transposed ? first_query(row) - i : start(row) - j;
      const int to = Transposed ? stop_query(row) - i : stop(row) - j;
      seen[r] = bits_before<F::kStep>(to) & ~bits_before<F::kStep>(from);
    }
#pragma unroll
    for (int n = 0; n < F::kStep / 2; ++n) {
      if (!(seen[row_of(n)] & 1u << n / 4 * 2 + n % 2)) values[n] = value;
    }
  }
};

// Where the mask has one row for all queries, the end of the last key in a range that it shows.
template <class F>
inline int shown_until(const typename F::M* row, int start, int stop) {
  if constexpr (F::kMasks && !F::kMaskHasRows && F::kMaskHasColumns) {
    for (; stop > start; stop -= 512) {
      int found = 0;
#pragma unroll
      for (int n = 0; n < 512; n += 32) {
        const int j = max(stop - 1 - n - lane(), start);
        if (widen(row[j]) != (F::kSelects ? 0 : -infinity<float>())) found = max(found, j + 1);
      }
      for (int other = 1; other < 32; other *= 2) {
        found = max(found, __shfl_xor_sync(0xffffffff, found, other));
      }
      if (found) return found;
    }
    return start;
  }
  return stop;
}

// A tile of the mask in shared memory. Rows need not be aligned: each is copied in the aligned
// chunks that cover it, and keeps its offset from the first of them.
template <class F, bool Transposed>
struct MaskTile {
  using M = typename F::M;
  static constexpr int kQueries = !F::kMaskHasRows ? 1 : Transposed ? F::kStep : F::kRows;
  static constexpr int kKeys = Transposed ? F::kRows : F::kStep;
  static constexpr int kPitch = kKeys * sizeof(M) + 16;
  static constexpr int kChunks = F::kMaskHasColumns ? kPitch / 16 - F::kMaskIsAligned : 1;

  alignas(16) char bytes[F::kMasks ? kQueries * kPitch : 16];

  // A bound for what is read: the end of the only row, or else of the whole mask.
  static const char* end_of(const M* mask, const M* head, const Geometry& g) {
    auto reach = [](int64 count, int64 stride) { return max((count - 1) * stride, int64(0)); };
    const M* last_row = mask + reach(g.batch, g.mask.batch) + reach(g.heads, g.mask.head) +
                        reach(g.queries, g.mask.row);
    const int64 columns = F::kMaskHasColumns ? g.keys : 1;
    return reinterpret_cast<const char*>((F::kMaskHasRows ? last_row : head) + columns);
  }

  // `head` is the mask of one head. Tiles start at multiples of 16, so offsets repeat among them.
  void fetch(const M* mask, const M* head, const Geometry& g, const TileSight& sight, int i,
             int j) {
    if constexpr (F::kMasks) {
      const M* first = head + (F::kMaskHasRows ? i * g.mask.row : 0) + (F::kMaskHasColumns ? j : 0);
      const int size = (F::kMaskHasColumns ? min(sight.length - j, kKeys) : 1) * int(sizeof(M));
      const char* end = end_of(mask, head, g);
      constexpr int kAcross = kQueries == 1 ? 32 : F::kMaskIsAligned ? 4 : 2;
      const int c = threadIdx.x % kAcross;
#pragma unroll
      for (int r = 0; r < kQueries; r += F::kThreads / kAcross) {
        const int row = r + threadIdx.x / kAcross;
        if (kQueries % (F::kThreads / kAcross) && row >= kQueries) break;
        const char* source = reinterpret_cast<const char*>(first + row * g.mask.row) + 16 * c;
        const int offset = F::kMaskIsAligned ? 0 : reinterpret_cast<uint64>(source) % 16;
        const int left = i + row < sight.queries ? offset + size - 16 * c : 0;
        // The very last chunk may pass the end, and is then copied a byte at a time.
        const int room = max(min(int64(end - (source - offset)), int64(kPitch)), int64(0));
        const int whole = F::kMaskIsAligned ? left : room / 16 * 16, until = min(left, whole);
        char* place = bytes + row * kPitch + 16 * c;
        const bool has_tail = whole < left && whole % (16 * kAcross) == 0;
#pragma unroll
        for (int n = 0; n < kChunks; n += kAcross) {
          if (n + kAcross > kChunks && n + c >= kChunks) break;
          if (has_tail && 16 * n == whole) continue;
          fetch_chunk<F>(place + 16 * n, source - offset + 16 * n, 16 * n < until);
        }
        if (has_tail) {
#pragma unroll 1
          for (int n = whole; n < left; ++n) place[n] = source[n - offset];
        }
      }
    }
  }

  // This lane's element n: a number to add, or a boolean.
  auto at(const M* head, const Geometry& g, int n) const {
    const int near = Transposed ? own_column() + column_of(n) % 16 : own_row(row_of(n));
    const int far = Transposed ? column_of(n) / 16 * 16 : 0;
    const int key = Transposed ? own_row(row_of(n)) : own_column() + column_of(n);
    const unsigned address =
        reinterpret_cast<uint64>(head) + (F::kMaskHasRows ? near * g.mask.row * sizeof(M) : 0);
    const char* row = bytes + (F::kMaskHasRows ? (near + far) * kPitch : 0);
    const M* values = reinterpret_cast<const M*>(row + (F::kMaskIsAligned ? 0 : address % 16));
    if constexpr (F::kMaskIsAligned && !Transposed) {
      return widen(load_pack<2>(values + own_column() + column_of(n - n % 2)).at[n % 2]);
    } else {
      return widen(values[F::kMaskHasColumns ? key : 0]);
    }
  }
};

// Which of a lane's weights survive dropout. It does not depend on the sizes of the tiles.
//
// A lane draws once for its 8 weights in each block of 16 queries by 16 keys, and each weight gets
// 15 bits. The exclusive or of the four words rounds the threshold up or down at random, so that
// the rate is exact to 32 bits.
template <class F, bool Transposed>
struct Kept {
  static constexpr int kWords = (F::kStep + 63) / 64;

  unsigned flags[kWords] = {};

  Kept(const Philox& philox, const Geometry& g, int b, int h, int i, int j) {
    if constexpr (F::kDrops) {
      const unsigned threshold = g.rate.threshold, warp = threadIdx.x / 32;
      const unsigned head = (b * g.heads + h) * tiles_of(g.queries, 16);
#pragma unroll
      for (int n = 0; n < F::kStep / 16; ++n) {
        const unsigned down = head + i / 16 + (Transposed ? n : warp);
        const unsigned across = (j / 16 + (Transposed ? warp : n)) * 32 + lane();
        const auto words = philox.words<7>(uint64(down) << 32 | across);
        const bool is_up = (words[0] ^ words[1] ^ words[2] ^ words[3]) < threshold << 15;
        const unsigned lift = (0x8000 - (threshold >> 17)) * 0x10001 - (is_up ? 0x10001 : 0);
        for (int w = 0; w < 4; ++w) {
          const int bit = n % 4 * 4 + (Transposed ? w % 2 * 2 + w / 2 : w);
          flags[n / 4] |= ((words[w] & 0x7fff7fff) + lift & 0x80008000) >> (15 - bit);
        }
      }
      if constexpr (Transposed) {
        for (int w = 0; w < kWords; ++w) flags[w] = transposed_block(flags[w]);
      }
    }
  }

  float only(int n, float value) const {
    return !F::kDrops || flags[n / 32] & 1u << (n % 2 * 16 + n % 32 / 2) ? value : 0;
  }
};
