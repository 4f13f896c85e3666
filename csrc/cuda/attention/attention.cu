// Attention split along the keys, so that the few queries of generation still fill a card.
//
// A block takes one split of one head's keys, kRows of the queries that share them, and up to kColumns of the
// values. It goes through its keys a tile at a time with a running softmax, and leaves each query's top
// score, sum of terms and weighted values. A second kernel merges the splits in order, so the bits never
// vary. Many queries are just more blocks: right, but without tensor cores.
#include <algorithm>
#include <vector>

#include "cuda/attention/tokens.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/vector_io.cuh"

namespace qk::cuda {
namespace {

constexpr int kThreads = 128, kRows = kThreads / kWarpSize;  // A warp keeps one query's softmax.
constexpr int kTile = kThreads;
constexpr int kTeam = 4;  // Threads that share a key. At 8 bits they read a sector of 32 bytes together.
constexpr int kColumns = kWarpSize * kOctet;
constexpr int kPagesAtOnce = 20;  // A kernel's parameters may take 4 KB.
constexpr float kNoScore = -__builtin_inff();

// Keys that lie in one page.
struct Piece {
  KeyRun run;
  PagePlace k, v;
};

struct Terms {
  float top, sum;
};

// What each split leaves for each row of the output.
struct Partials {
  int64_t outputs;  // Those rows.
  Terms* terms;     // [splits, outputs].
  float* weighted;  // [splits, outputs, value_dim].
};

// One launch. Its blocks are [batch × kv_heads, splits, column_tiles, row_tiles].
struct Work {
  Attention p;
  TokenFormat k, v;
  int64_t row_tiles, column_tiles, splits, split_keys;
  int lanes;  // The threads that share a value: a power of two.
  Partials partials;
  int pieces;
  Piece piece[kPagesAtOnce];
};

// The queries follow it, as [kRows, dim in whole octets].
struct Shared {
  float k_table[kTableCodes], v_table[kTableCodes];
  float4 scores[kTile];  // Then the softmax's terms. A lane for each query.
  float kept[kRows];     // The share of the earlier terms under the new top score.
  float sums[kRows][kOctet][kThreads];
};

struct LargerScore {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A NaN score is never the top, and gives a NaN term.
__device__ __forceinline__ float softmax_term(float score, float top) {
  return expf(score - (top == kNoScore ? 0.0f : top));
}

__device__ __forceinline__ float mask_at(const Mask& mask, int64_t index) {
  if (!mask.is_bool) return load_float(mask.data, mask.dtype, index);
  return static_cast<const uint8_t*>(mask.data)[index] != 0 ? 0.0f : kNoScore;
}

// The products of the queries with `count` keys from `token` on, which a team of threads takes in turn.
template <class Reader>
__device__ __forceinline__ void score_keys(const Reader& keys, int64_t token, int count, const float* q,
                                           int dim, float4* scores) {
#pragma unroll 1
  for (int first = 0; first < count; first += kThreads / kTeam) {
    const int key = first + threadIdx.x / kTeam;
    float sums[kRows] = {};
#pragma unroll 2
    for (int col = threadIdx.x % kTeam * kOctet; col < dim && key < count; col += kTeam * kOctet) {
      float values[kOctet];
      keys.read(token + key, col, values);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float4* own = reinterpret_cast<const float4*>(q + row * dim + col);
        const float query[] = {own[0].x, own[0].y, own[0].z, own[0].w,
                               own[1].x, own[1].y, own[1].z, own[1].w};
#pragma unroll
        for (int i = 0; i < kOctet; ++i) sums[row] = fmaf(query[i], values[i], sums[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) sums[row] = reduce_lanes(sums[row], kTeam, Sum{});
    if (threadIdx.x % kTeam == 0) scores[key] = {sums[0], sums[1], sums[2], sums[3]};
  }
}

// A warp masks its query's scores and replaces them by terms. Returns the share that the earlier ones keep.
__device__ __forceinline__ float exponentiate(const Attention& p, int64_t in_mask, int64_t seen,
                                              float4* scores, Terms& terms) {
  constexpr int kEach = kTile / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  float* const own = reinterpret_cast<float*>(scores) + threadIdx.x / kWarpSize;
  float score[kEach], top = terms.top, sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int key = i * kWarpSize + lane;
    score[i] = key < seen ? own[key * kRows] * p.scale : kNoScore;
    if (key < seen && p.mask.data) score[i] += mask_at(p.mask, in_mask + key);
    top = fmaxf(top, score[i]);
  }
  top = reduce_lanes(top, kWarpSize, LargerScore{});
#pragma unroll
  for (int i = 0; i < kEach; ++i) sum += own[(i * kWarpSize + lane) * kRows] = softmax_term(score[i], top);
  const float kept = softmax_term(terms.top, top);
  terms = {top, fmaf(terms.sum, kept, reduce_lanes(sum, kWarpSize, Sum{}))};
  return kept;
}

// A thread has eight columns from `col` on, and its share of the keys.
template <class Reader>
__device__ __forceinline__ void weigh_values(const Reader& reader, int64_t token, int count, int64_t col,
                                             int lanes, const Shared& shared, float (&sums)[kRows][kOctet]) {
#pragma unroll
  for (int i = 0; i < kRows * kOctet; ++i) sums[i / kOctet][i % kOctet] *= shared.kept[i / kOctet];
#pragma unroll 2
  for (int key = threadIdx.x / lanes; key < count; key += kThreads / lanes) {
    float values[kOctet];
    reader.read(token + key, col, values);
    const float4 all = shared.scores[key];
    const float terms[] = {all.x, all.y, all.z, all.w};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) sums[row][i] = fmaf(terms[row], values[i], sums[row][i]);
    }
  }
}

template <bool kWholeOctets>
__global__ void __launch_bounds__(kThreads, 3) attention_splits(const __grid_constant__ Work work) {
  const Attention& p = work.p;
  Shared& shared = *shared_memory<Shared>();
  float* const q = reinterpret_cast<float*>(&shared + 1);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int dim = static_cast<int>(round_up(p.dim, kOctet));

  uint32_t place = blockIdx.x;
  const auto next = [&](int64_t count) {
    const uint32_t size = static_cast<uint32_t>(count), index = place % size;
    place /= size;
    return int64_t{index};
  };
  const int64_t row = next(work.row_tiles) * kRows + warp, first_col = next(work.column_tiles) * kColumns;
  const int64_t split = next(work.splits), batch_and_head = place, head = next(p.kv_heads);
  // A warp past the last query repeats it, and stores nothing.
  const int64_t rows = rows_per_head(p);
  const QueryRow query(p, batch_and_head, min_of(row, rows - 1));
  const int64_t in_q = p.q_strides(query.batch, query.head, query.query);
  const int64_t in_mask = p.mask.strides(query.batch, query.head, query.query);
  for (int col = lane; col < dim; col += kWarpSize)
    q[warp * dim + col] = col < p.dim ? load_float(p.q, in_q + col) : 0.0f;
  fill_code_table(shared.k_table, work.k.layout.element);
  fill_code_table(shared.v_table, work.v.layout.element);
  __syncthreads();

  const int64_t block_sees = visible_keys(p, QueryRow(p, 0, min_of(row - warp + kRows, rows) - 1).query);
  const int64_t begin = work.piece[0].run.key + split * work.split_keys;
  const int64_t end = min_of(begin + work.split_keys, block_sees);
  const int64_t col = first_col + threadIdx.x % work.lanes * kOctet;
  Terms terms{kNoScore, 0.0f};
  float sums[kRows][kOctet] = {};
#pragma unroll 1
  for (int index = 0; index < work.pieces; ++index) {
    const Piece& piece = work.piece[index];
    const int64_t stop = min_of(end, piece.run.key + piece.run.count);
#pragma unroll 1
    for (int64_t key = max_of(begin, piece.run.key); key < stop; key += kTile) {
      using Reader = TokenReader<kWholeOctets>;
      const int64_t token = piece.run.token + key - piece.run.key;
      const int count = static_cast<int>(min_of<int64_t>(kTile, stop - key));
      score_keys(Reader(work.k, piece.k, shared.k_table, query.batch, head, batch_and_head), token, count, q,
                 dim, shared.scores);
      __syncthreads();  // The scores are written.
      const int64_t seen = min_of<int64_t>(count, visible_keys(p, query.query) - key);
      const float kept = exponentiate(p, in_mask + key, seen, shared.scores, terms);
      if (lane == 0) shared.kept[warp] = kept;
      __syncthreads();  // The terms are written.
      weigh_values(Reader(work.v, piece.v, shared.v_table, query.batch, head, batch_and_head), token,
                   col < p.value_dim ? count : 0, col, work.lanes, shared, sums);
      __syncthreads();  // The terms are read.
    }
  }

#pragma unroll
  for (int i = 0; i < kRows * kOctet; ++i)
    shared.sums[i / kOctet][i % kOctet][threadIdx.x] = sums[i / kOctet][i % kOctet];
  __syncthreads();
  if (row >= rows) return;
  const int64_t slot = split * work.partials.outputs + query.output(p);
  if (lane == 0 && first_col == 0) work.partials.terms[slot] = terms;
  for (int i = lane; i < kColumns && first_col + i < p.value_dim; i += kWarpSize) {
    float sum = 0.0f;
    for (int thread = i / kOctet; thread < kThreads; thread += work.lanes)
      sum += shared.sums[warp][i % kOctet][thread];
    work.partials.weighted[slot * p.value_dim + first_col + i] = sum;
  }
}

// A thread for each value of the output.
__global__ void __launch_bounds__(kVectorThreads)
    attention_merge(const __grid_constant__ Partials partials, int64_t splits,
                    const __grid_constant__ Divider cols, void* out, DType dtype) {
  const int64_t index = thread_number(), row = cols.quotient(index);
  if (row >= partials.outputs) return;
  float top = kNoScore, sum = 0.0f, weighted = 0.0f;
  for (int64_t split = 0; split < splits; ++split)
    top = fmaxf(top, partials.terms[split * partials.outputs + row].top);
  for (int64_t split = 0; split < splits; ++split) {
    const Terms terms = partials.terms[split * partials.outputs + row];
    const float share = softmax_term(terms.top, top);
    sum = fmaf(share, terms.sum, sum);
    weighted = fmaf(share, partials.weighted[split * partials.outputs * cols.divisor() + index], weighted);
  }
  store_float(out, dtype, index, sum == 0.0f ? 0.0f : weighted / sum);
}

// How the keys are shared out. It depends only on the shapes, the pages and the card.
struct Splitting {
  int64_t row_tiles, column_tiles, blocks_per_split, split_keys, splits = 0, outputs;
  std::vector<KeyRun> runs;

  Splitting(const Attention& p, const Device& device)
      : row_tiles(ceil_div(rows_per_head(p), kRows)),
        column_tiles(ceil_div(p.value_dim, kColumns)),
        blocks_per_split(p.batch * p.kv_heads * column_tiles * row_tiles),
        outputs(p.batch * p.queries * p.heads) {
    constexpr int kBlocksPerMultiprocessor = 4;
    const int64_t wanted =
        ceil_div(kBlocksPerMultiprocessor * info_of(device).multiprocessors, blocks_per_split);
    split_keys = std::max<int64_t>(kTile, round_up(ceil_div(p.keys, wanted), kTile));
    for_each_run(p.k, p.start, p.keys, p.keys, [&](const KeyRun& run) { runs.push_back(run); });
    for (size_t first = 0; first < runs.size(); first += kPagesAtOnce) splits += splits_from(first);
  }

  int pieces_from(size_t first) const {
    return static_cast<int>(std::min<size_t>(kPagesAtOnce, runs.size() - first));
  }

  // Those of the launch that starts with that run.
  int64_t splits_from(size_t first) const {
    const KeyRun& last = runs[first + pieces_from(first) - 1];
    return ceil_div(last.key + last.count - runs[first].key, split_keys);
  }
};

}  // namespace

int64_t scratch_bytes(const Attention& p, const Device& device) {
  const Splitting plan(p, device);
  return plan.splits * plan.outputs * (sizeof(Terms) + p.value_dim * sizeof(float));
}

void run(const Attention& p, const Device& device, void* scratch) {
  const Splitting plan(p, device);
  Terms* const terms = static_cast<Terms*>(scratch);
  const Partials all{plan.outputs, terms, reinterpret_cast<float*>(terms + plan.splits * plan.outputs)};
  int lanes = 1;
  while (lanes < kWarpSize && lanes * kOctet < p.value_dim) lanes *= 2;
  const size_t shared_bytes = sizeof(Shared) + kRows * round_up(p.dim, kOctet) * sizeof(float);
  Partials partials = all;
  for (size_t first = 0; first < plan.runs.size(); first += kPagesAtOnce) {
    const int64_t page = plan.runs[first].page;
    Work work{p,
              TokenFormat::of(p.k[page], p.dim),
              TokenFormat::of(p.v[page], p.value_dim),
              plan.row_tiles,
              plan.column_tiles,
              plan.splits_from(first),
              plan.split_keys,
              lanes,
              partials,
              plan.pieces_from(first)};
    bool whole_octets = true;
    for (int i = 0; i < work.pieces; ++i) {
      const KeyRun& run = plan.runs[first + i];
      work.piece[i] = {run, PagePlace::of(p.k[run.page]), PagePlace::of(p.v[run.page])};
      whole_octets &= has_whole_octets(p.k[run.page]) && has_whole_octets(p.v[run.page]);
    }
    launch("attention_splits", whole_octets ? attention_splits<true> : attention_splits<false>,
           {plan.blocks_per_split * work.splits, kThreads, shared_bytes}, device, work);
    partials.terms += work.splits * plan.outputs;
    partials.weighted += work.splits * plan.outputs * p.value_dim;
  }
  launch("attention_merge", attention_merge, thread_for_each(plan.outputs * p.value_dim), device, all,
         plan.splits, Divider(p.value_dim), p.out, p.q.dtype);
}

}  // namespace qk::cuda
