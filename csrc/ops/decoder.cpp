// Llama-like decoder blocks, for qk.fuse. They spare a small model the Python and dispatch between some
// thirty of torch's operators in each block.
//
// `before_attention` and `after_attention` are the halves of one block, for any tokens and any cache.
// `decode_step` takes one token through every block.
#include "problems/decoder.h"

#include "ops/arguments.h"
#include "ops/cache.h"
#include "ops/projections.h"

namespace qk::ops {
namespace {

// Queries, keys or values: [batch, heads, room, dim].
struct Heads {
  void* data;
  int64_t count, room;

  Strides strides(int64_t dim) const { return {count * room * dim, room * dim, dim}; }
};

// The work on a [batch, tokens, cols] input. Every float argument must have its dtype.
class Blocks {
 public:
  Blocks(Call& call, const Tensor& x, double eps)
      : call_(call), scalar_type_(x.scalar_type()), eps_(static_cast<float>(eps)) {
    if (x.dim() != 3 || x.numel() == 0)
      call.fail("x has shape ", describe(x.sizes()), "; it must be [batch, tokens, columns], and not empty");
    batch = x.size(0), tokens = x.size(1), rows = call.matrix("x", x.sizes()).rows, cols = x.size(2);
    dtype = call.float_dtype("x", scalar_type_);
  }

  const void* read(const char* name, const Tensor& tensor, Sizes shape) const {
    call_.expect_dtype(name, tensor, scalar_type_);
    call_.expect_shape(name, tensor, shape);
    return call_.read(name, tensor);
  }

  RmsNorm norm(const Tensor& weight, int64_t width) const { return {read("a norm", weight, {width}), eps_}; }

  void* temporary(int64_t width) const { return call_.temporary(rows * width * size_of(dtype)); }

  // They also give the size of a head.
  void read_angles(const Tensor& cos, const Tensor& sin) {
    if (cos.dim() != 3 || cos.numel() == 0 || cos.size(2) % 2 != 0)
      call_.fail("cos has shape ", describe(cos.sizes()), "; it must be [batch or 1, tokens, an even size]");
    dim = cos.size(2);
    const int64_t count = cos.size(0) == 1 ? 1 : batch;
    cos_ = read("cos", cos, {count, tokens, dim}), sin_ = read("sin", sin, {count, tokens, dim});
    angle_stride_ = count == 1 ? 0 : tokens * dim;
  }

  struct FirstHalf {
    RmsNorm norm, q_norm, k_norm;
    Projection q, k, v;
    int64_t heads, kv_heads;
  };

  // `norms` has the input's, and then those of q and k if there are any.
  FirstHalf first_half(const Tensor* norms, bool has_head_norms, ProjectionReader& layers) const {
    const auto of_head = [&](int i) { return has_head_norms ? norm(norms[i], dim) : RmsNorm{}; };
    FirstHalf half{norm(norms[0], cols),
                   of_head(1),
                   of_head(2),
                   layers.next("q", rows, cols),
                   layers.next("k", rows, cols),
                   layers.next("v", rows, cols)};
    const int64_t q = half.q.outputs(), k = half.k.outputs(), v = half.v.outputs();
    if (k % dim != 0 || q % k != 0 || v != k) {
      call_.fail("q, k and v have ", q, ", ", k, " and ", v, " outputs, which are not grouped heads of ",
                 dim);
    }
    half.heads = q / dim, half.kv_heads = k / dim;
    return half;
  }

  // Normalises and projects x, and turns the queries and keys by the rotary embedding.
  void run(const FirstHalf& half, const void* x, Heads q, Heads k, Heads v) const {
    void *const normed = temporary(cols), *const raw_q = temporary(half.q.outputs());
    void *const raw_k = temporary(half.k.outputs()), *const raw_v = temporary(half.v.outputs());
    call_.launch_on_cpu(AddNorm{dtype, rows, cols, x, nullptr, nullptr, half.norm, normed});
    project(call_, {normed, dtype}, weight_traffic, {{half.q, raw_q}, {half.k, raw_k}, {half.v, raw_v}});
    const auto split = [&](const void* raw, RmsNorm norm, const void* cos, Heads to) {
      call_.launch_on_cpu(Rotary{dtype, batch, tokens, to.count, dim, raw, norm, cos, sin_, angle_stride_,
                                 to.data, to.strides(dim)});
    };
    split(raw_q, half.q_norm, cos_, q), split(raw_k, half.k_norm, cos_, k), split(raw_v, {}, nullptr, v);
  }

  struct SecondHalf {
    RmsNorm norm;
    Projection o, gate, up, down;
    Activation activation;
  };

  SecondHalf second_half(const Tensor& weight, ProjectionReader& layers, int64_t attended,
                         const Text& activation) const {
    SecondHalf half{norm(weight, cols), layers.next("o", rows, attended), layers.next("gate", rows, cols),
                    layers.next("up", rows, cols)};
    half.down = layers.next("down", rows, half.gate.outputs());
    if (half.o.outputs() != cols || half.down.outputs() != cols || half.up.outputs() != half.gate.outputs()) {
      call_.fail("o, gate, up and down have ", half.o.outputs(), ", ", half.gate.outputs(), ", ",
                 half.up.outputs(), " and ", half.down.outputs(), " outputs; o and down need x's ", cols,
                 ", and up as many as gate");
    }
    half.activation = parse_activation(call_, activation);
    return half;
  }

  // With h = x + o(attended) and n = norm(h), out = h + down(activation(gate(n)) * up(n)). It may be x.
  void run(const SecondHalf& half, const void* x, const void* attended, void* out) const {
    const int64_t inner = half.gate.outputs();
    void *const step = temporary(cols), *const gates = temporary(inner), *const ups = temporary(inner);
    project(call_, {attended, dtype}, weight_traffic, {{half.o, step}});
    call_.launch_on_cpu(AddNorm{dtype, rows, cols, x, step, out, half.norm, step});
    project(call_, {step, dtype}, weight_traffic, {{half.gate, gates}, {half.up, ups}});
    call_.launch_on_cpu(Gate{dtype, rows * inner, gates, ups, half.activation});
    project(call_, {gates, dtype}, weight_traffic, {{half.down, step}});
    call_.launch_on_cpu(AddNorm{dtype, rows, cols, out, step, out, {}, nullptr});
  }

  DType dtype;
  int64_t batch, tokens, rows, cols, dim = 0, weight_traffic = 0;

 private:
  Call& call_;
  const ScalarType scalar_type_;
  const float eps_;
  const void *cos_ = nullptr, *sin_ = nullptr;
  int64_t angle_stride_ = 0;
};

// Returns q, k and v as [batch, heads, tokens, dim].
std::tuple<Tensor, Tensor, Tensor> before_attention(const Tensor& x, const TensorList& norms, double eps,
                                                    const TensorList& tensors,
                                                    const std::vector<Text>& formats, const Tensor& options,
                                                    const Tensor& cos, const Tensor& sin) {
  Call call("before_attention", "x", x);
  Blocks blocks(call, x, eps);
  blocks.read_angles(cos, sin);
  if (norms.size() != 1 && norms.size() != 3) call.fail("there are ", norms.size(), " norms; give 1 or 3");
  ProjectionReader layers(call, tensors, formats, options, 3);
  const Blocks::FirstHalf half = blocks.first_half(norms.data(), norms.size() == 3, layers);
  const auto allocate = [&](int64_t heads) {
    return call.empty({blocks.batch, heads, blocks.tokens, blocks.dim}, x.scalar_type());
  };
  const auto heads = [](const Tensor& t) { return Heads{t.mutable_data_ptr(), t.size(1), t.size(2)}; };
  const Tensor q = allocate(half.heads), k = allocate(half.kv_heads), v = allocate(half.kv_heads);
  blocks.run(half, call.read("x", x), heads(q), heads(k), heads(v));
  return {q, k, v};
}

// `attended` is [batch, tokens, heads, dim].
Tensor after_attention(const Tensor& x, const Tensor& attended, const Tensor& norm, double eps,
                       const TensorList& tensors, const std::vector<Text>& formats, const Tensor& options,
                       const Text& activation) {
  Call call("after_attention", "x", x);
  const Blocks blocks(call, x, eps);
  if (attended.dim() != 4 || attended.numel() == 0) {
    call.fail("attended has shape ", describe(attended.sizes()),
              "; it must be [batch, tokens, heads, dim], and not empty");
  }
  call.matrix("attended", attended.sizes());
  const int64_t heads = attended.size(2), dim = attended.size(3);
  const void* const mixed = blocks.read("attended", attended, {blocks.batch, blocks.tokens, heads, dim});
  ProjectionReader layers(call, tensors, formats, options, 4);
  const Blocks::SecondHalf half = blocks.second_half(norm, layers, heads * dim, activation);
  Tensor out = call.empty(x.sizes(), x.scalar_type());
  blocks.run(half, call.read("x", x), mixed, out.mutable_data_ptr());
  return out;
}

// A step's cache of floats: [2 * blocks, batch, heads, room, dim], with each block's keys and then its
// values.
class FloatCache {
 public:
  FloatCache(Call& call, const TensorList& cache, const Tensor& x, int64_t blocks, int64_t dim,
             int64_t position)
      : dtype_(call.float_dtype("x", x.scalar_type())), dim_(dim), position_(position) {
    if (cache.size() != 1 || cache[0].dim() != 5 || cache[0].numel() == 0 || position < 0 ||
        position >= cache[0].size(3))
      call.fail("a float cache must be one [2 * blocks, batch, heads, room, dim], with room at ", position);
    const Tensor& all = cache[0];
    heads = all.size(2), room_ = all.size(3), bytes_ = x.size(0) * heads * room_ * dim * size_of(dtype_);
    call.expect_dtype("cache", all, x.scalar_type());
    call.expect_shape("cache", all, {2 * blocks, x.size(0), heads, room_, dim});
    data_ = static_cast<uint8_t*>(call.write("cache", all, true, {}));
  }

  // Where a block is to put the token's keys or values.
  Heads place(int64_t block, int side) const {
    return {data_ + (2 * block + side) * bytes_ + position_ * dim_ * size_of(dtype_), heads, room_};
  }

  // Takes them from there, and makes all the tokens a problem's.
  void add(int64_t block, Heads k, Heads, Attention& p) {
    for (int side = 0; side < 2; ++side)
      pages_[side] = {room_, false, {data_ + (2 * block + side) * bytes_, dtype_}, {}, k.strides(dim_)};
    p.k = &pages_[0], p.v = &pages_[1], p.pages = 1;
  }

  int64_t heads;

 private:
  const DType dtype_;
  const int64_t dim_, position_;
  int64_t room_, bytes_;
  uint8_t* data_;
  Page pages_[2];
};

// The same for a quantized cache: each block's pages in turn, and as many for each.
class PagedCache {
 public:
  PagedCache(Call& call, const TensorList& pages, const Format& format, const Blocks& work, int64_t blocks,
             int64_t position)
      : work_(work), position_(position) {
    const size_t each = pages.size() / blocks;
    if (each * blocks != pages.size())
      call.fail(pages.size(), " pages cannot be shared by ", blocks, " blocks");
    blocks_.reserve(blocks);
    for (int64_t block = 0; block < blocks; ++block) {
      const CachePages& own =
          blocks_.emplace_back(call, pages.data() + block * each, each, format, work.dim, work.dim);
      heads = blocks_[0].heads;
      if (own.batch != work.batch || own.heads != heads)
        call.fail("a block's pages have another batch than x, or other heads than the first's");
      own.check_tokens(position, 1);
    }
  }

  Heads place(int64_t, int) const { return {work_.temporary(heads * work_.dim), heads, 1}; }

  void add(int64_t block, Heads k, Heads v, Attention& p) const {
    blocks_[block].write(CachePages::kKeys, {k.data, work_.dtype}, position_, 1);
    blocks_[block].write(CachePages::kValues, {v.data, work_.dtype}, position_, 1);
    blocks_[block].attach(p, 0, position_ + 1);
  }

  int64_t heads = 0;

 private:
  const Blocks& work_;
  const int64_t position_;
  std::vector<CachePages> blocks_;
};

// The token's keys and values go to `position` in the cache, which is quantized if it has a format. `norms`
// has each block's in the order of their use, then the model's last. `mask` is bool, [batch, position + 1].
Tensor decode_step(const Tensor& x, const TensorList& norms, double eps, const TensorList& tensors,
                   const std::vector<Text>& formats, const Tensor& options, const Tensor& cos,
                   const Tensor& sin, const Text& activation, double scale, const TensorList& cache_tensors,
                   const OptionalText& cache_format, int64_t position, const OptionalTensor& mask) {
  Call call("decode_step", "x", x);
  Blocks blocks(call, x, eps);
  blocks.read_angles(cos, sin);
  const int64_t batch = blocks.batch, dim = blocks.dim, count = options.dim() == 2 ? options.size(0) / 7 : 0;
  if (blocks.tokens != 1) call.fail("x has shape ", describe(x.sizes()), "; it must be one token");
  if (count == 0) call.fail("options has shape ", describe(options.sizes()), "; it needs 7 rows a block");
  const int64_t given = static_cast<int64_t>(norms.size()), per_block = given == 4 * count + 1 ? 4 : 2;
  if (given != per_block * count + 1)
    call.fail("there are ", given, " norms; give 2 or 4 a block, and one more");

  ProjectionReader layers(call, tensors, formats, options, 7 * count);
  std::vector<std::pair<Blocks::FirstHalf, Blocks::SecondHalf>> halves;
  halves.reserve(count);
  for (const Tensor* own = norms.data(); own != &norms.back(); own += per_block) {
    const Blocks::FirstHalf first = blocks.first_half(own, per_block == 4, layers);
    halves.emplace_back(first, blocks.second_half(own[per_block - 1], layers, first.q.outputs(), activation));
  }
  blocks.weight_traffic = layers.bytes();
  const RmsNorm last_norm = blocks.norm(norms.back(), blocks.cols);
  const void* hidden = call.read("x", x);
  Tensor result = call.empty(x.sizes(), x.scalar_type());
  void* const out = result.mutable_data_ptr();

  const auto run_blocks = [&](auto cache) {
    for (const auto& [first, second] : halves) {
      if (first.kv_heads != cache.heads)
        call.fail("k has ", first.kv_heads, " heads, but the cache has ", cache.heads);
    }
    Attention attention{batch, 0, 1, position + 1, dim, dim, cache.heads};
    attention.scale = static_cast<float>(scale);
    if (mask) {
      call.expect_dtype("mask", *mask, ScalarType::Bool);
      call.expect_shape("mask", *mask, {batch, attention.keys});
      attention.mask = {call.read("mask", *mask), true, {}, {attention.keys, 0, 0}};
    }
    for (int64_t block = 0; block < count; ++block) {
      const Call::Scope scope(call);
      const auto& [first, second] = halves[block];
      const Heads q{blocks.temporary(first.q.outputs()), first.heads, 1};
      const Heads k = cache.place(block, 0), v = cache.place(block, 1);
      blocks.run(first, hidden, q, k, v);
      cache.add(block, k, v, attention);
      attention.heads = q.count, attention.q = {q.data, blocks.dtype}, attention.q_strides = q.strides(dim);
      attention.out = blocks.temporary(first.q.outputs());
      call.launch_on_cpu(attention);
      blocks.run(second, hidden, attention.out, out);
      hidden = out;
    }
  };
  if (cache_format) {
    run_blocks(PagedCache(call, cache_tensors, parse_format(call, *cache_format), blocks, count, position));
  } else {
    run_blocks(FloatCache(call, cache_tensors, x, count, dim, position));
  }
  call.launch_on_cpu(AddNorm{blocks.dtype, batch, blocks.cols, hidden, nullptr, nullptr, last_norm, out});
  call.copy_back();
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(qkernels, library) {
  const std::string layers = "float eps, Tensor[] tensors, str[] formats, Tensor options, ";
  const std::string first = "(Tensor x, Tensor[] norms, " + layers + "Tensor cos, Tensor sin";
  define(library, {"before_attention"}, first + ") -> (Tensor, Tensor, Tensor)");
  define(library, {"after_attention"},
         "(Tensor x, Tensor attended, Tensor norm, " + layers + "str activation) -> Tensor");
  define(library, {"decode_step"},
         first +
             ", str activation, float scale, Tensor(a!)[] cache, str? cache_format, int position, "
             "Tensor? mask) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(qkernels, CPU, library) {
  library.impl("before_attention", TORCH_BOX(&before_attention));
  library.impl("after_attention", TORCH_BOX(&after_attention));
  library.impl("decode_step", TORCH_BOX(&decode_step));
}

}  // namespace qk::ops
