// HostMatMul: a batched matrix product, a bias and a one-input Program, as one kernel.
// Inputs: a, b (packed if `packed_columns` is not negative), and optionally the bias.
#include <optional>

#include "broadcast.h"
#include "cube/gemm.h"
#include "vector/program.h"

namespace ge {
namespace {

constexpr Index kTaskRows = 240;

// The last two axes of a tensor, transposed or not.
struct Matrices {
  const float* data;
  Shape batch;
  Index rows, columns, row_stride, column_stride;

  Matrices(const Tensor& tensor, bool transposed) : data(tensor.floats()) {
    const Shape& shape = tensor.shape;
    require(shape.size() >= 2, "a matrix product needs two axes on each side");
    batch.assign(shape.begin(), shape.end() - 2);
    rows = shape[shape.size() - 2], columns = row_stride = shape.back(), column_stride = 1;
    if (transposed) std::swap(rows, columns), std::swap(row_stride, column_stride);
  }

  // Copies up to kC0 values of one row, and zeros after them.
  GE_INLINE void copy_block(Index matrix, Index row, Index column, float* target) const {
    const float* const source =
        data + matrix * rows * columns + row * row_stride + column * column_stride;
    if (column_stride == 1)
      GE_UNROLLED_FOR (Index i = 0; i < kC0; i += kLanes)
        store(target + i, load_some(source + i, columns - column - i));
    else
      for (Index i = 0; i < kC0; ++i)
        target[i] = column + i < columns ? source[i * column_stride] : 0;
  }
};

struct MatrixWeights final : Weights {
  MatrixWeights(const Matrices& b, Index matrix) : b(b), matrix(matrix) {}
  Panel panel(Index first_block, Index blocks, Index start, Index depth,
              float* scratch) const override {
    for (Index term = 0; term < depth; ++term)
      for (Index block = 0; block < blocks; ++block)
        b.copy_block(matrix, start + term, (first_block + block) * kC0,
                     scratch + (term * blocks + block) * kC0);
    return {scratch};
  }
  const Matrices& b;
  Index matrix;
};

// Some rows of the left-hand side as [blocks][rows][kC0], so that a tile reads adjacent memory.
struct PackedRows {
  SharedInput shared;
  Buffer values;
  std::vector<Index> offsets;
  Depth depth;

  void pack(const Matrices& a, Index matrix, Index first, Index count) {
    const Index blocks = ceil_div(a.columns, kC0), stride = (count + 1) * kC0;
    float* const data = values.reserve(std::max<Index>(blocks, 1) * stride);
    offsets.clear();
    for (Index row = 0; row < count; ++row) {
      offsets.push_back(row * kC0);
      for (Index block = 0; block < blocks; ++block)
        a.copy_block(matrix, first + row, block * kC0, data + block * stride + row * kC0);
    }
    depth = {};
    depth.append_channels(0, 0, a.columns, stride);
  }
};

class HostMatMul final : public Kernel {
 public:
  explicit HostMatMul(const Attributes& attributes)
      : program_(attributes.text("program")),
        transpose_a_(attributes.integer("transpose_a")),
        transpose_b_(attributes.integer("transpose_b")),
        packed_columns_(attributes.integer("packed_columns")),
        packed_depth_(attributes.integer("packed_depth")) {
    require(program_.input_count() == 1, "a matrix product's program takes one input");
  }

  void run(Context& context) const override {
    Matrices a(context.input(0), transpose_a_);
    std::optional<Matrices> b;
    std::optional<PackedWeights> packed;
    if (packed_columns_ < 0)
      b.emplace(context.input(1), transpose_b_);
    else
      packed.emplace(context.input(1), ceil_div(packed_columns_, kC0), packed_depth_);
    const Index columns = b ? b->columns : packed_columns_, depth = b ? b->rows : packed_depth_;
    if (a.columns != depth)
      throw std::invalid_argument("cannot multiply " + to_string({a.rows, a.columns}) + " by " +
                                  to_string({depth, columns}));
    const Index blocks = ceil_div(columns, kC0);
    std::vector<float> bias(blocks * kC0);
    if (context.input_count() > 2) {
      const Tensor given = context.input(2);
      require_shape(given.shape, {columns}, "the bias");
      std::copy_n(given.floats(), columns, bias.begin());
    }

    const Shape b_batch = b ? b->batch : Shape{};
    Shape batch = broadcast(a.batch, b_batch), shape = batch;
    shape.insert(shape.end(), {a.rows, columns});
    float* const y = context.output(shape);
    if (product(shape.begin(), shape.end()) == 0) return;
    if (b_batch.empty() && !transpose_a_) {  // one tall matrix shares the weights better
      a.rows *= product(batch.begin(), batch.end());
      a.batch = batch = {};
    }
    const BroadcastMap a_matrix(a.batch, batch), b_matrix(b_batch, batch);
    const Index band = ceil_div(a.rows, ceil_div(a.rows, kTaskRows)),
                bands = ceil_div(a.rows, band);
    const Index panels = ceil_div(blocks, kTaskBlocks);
    const std::uint64_t call = SharedInput::new_call();

    context.parallel_for(product(batch.begin(), batch.end()) * bands * panels, [&](Index task) {
      static thread_local PackedRows left;
      static thread_local Buffer buffer;
      const Index part = task / panels, matrix = part / bands, top = part % bands * band;
      const Index count = std::min(band, a.rows - top);
      const Index first = task % panels * kTaskBlocks,
                  width = std::min(kTaskBlocks, blocks - first);
      float* const sums = buffer.reserve(width * count * kC0);
      if (left.shared.is_stale(call, part)) left.pack(a, a_matrix(matrix), top, count);
      float* const corner = y + (matrix * a.rows + top) * columns + first * kC0;
      Upcoming upcoming;
      for (Index block = 0; block < width; ++block)
        upcoming.add({corner + block * kC0, columns * Index{sizeof(float)}, count});
      const auto multiply = [&](const Weights& weights) {
        gemm({left.values.data(), left.offsets.data(), count}, left.depth, weights, first, width,
             bias.data(), sums, &upcoming);
      };
      b ? multiply(MatrixWeights(*b, b_matrix(matrix))) : multiply(*packed);
      const Operand input{sums, false};
      program_.run(&input, width * count * kC0, sums);
      for (Index row = 0; row < count; ++row) {
        for (Index block = 0; block < width; ++block) {
          const Index column = (first + block) * kC0;
          const float* const source = sums + (block * count + row) * kC0;
          float* const target = corner + row * columns + block * kC0;
          GE_UNROLLED_FOR (Index i = 0; i < kC0; i += kLanes)
            store_some(target + i, columns - column - i, load(source + i));
        }
      }
    });
  }

 private:
  Program program_;
  bool transpose_a_, transpose_b_;
  Index packed_columns_, packed_depth_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostMatMul)
