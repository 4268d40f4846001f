// Direct convolution: general, 1x1 and grouped as a matrix product, and depthwise lane by lane.
#include "cube/convolution.h"

namespace ge {
namespace {

// One sample's input over the rectangle `held`, as [blocks][rows][columns][lanes].
struct InputLayout {
  Rect held;
  Index lanes;

  Index block_stride() const { return held.area() * lanes; }

  Depth depth(const Convolution& c, Index group) const {
    const Index channels = c.channels / c.groups;
    const Index row_step = c.window.rows.dilation * held.columns.size();
    Depth depth;
    for (Index i = 0; i < c.window.rows.kernel; ++i)
      for (Index j = 0; j < c.window.columns.kernel; ++j)
        depth.append_channels((i * row_step + j * c.window.columns.dilation) * lanes,
                              group * channels, channels, block_stride());
    return depth;
  }

  // Where each output's window starts.
  Rows rows(const Convolution& c, const float* data, const Rect& outputs) const {
    static thread_local std::vector<Index> offsets;
    offsets.clear();
    const Rect read = c.window.reads(outputs);
    const Index corner = held.offset(read.rows.begin, read.columns.begin) / kC0;
    const Index row_step = c.window.rows.stride * held.columns.size();
    for (Index y = 0; y < outputs.rows.size(); ++y)
      for (Index x = 0; x < outputs.columns.size(); ++x)
        offsets.push_back((corner + y * row_step + x * c.window.columns.stride) * lanes);
    return {data, offsets.data(), outputs.area()};
  }
};

class Direct final : public Algorithm {
 public:
  Direct(const Convolution& c, Context& context)
      : c_(c), layout_{c.window.input(), kC0}, data_(c.x.data) {
    const Rect read = c.window.reads(c.window.output());
    if (read.rows.begin < 0 || read.columns.begin < 0 || read.rows.end > c.x.height ||
        read.columns.end > c.x.width)
      pad_input(read, context);
    for (Index group = 0; group < c.groups; ++group) depths_.push_back(layout_.depth(c, group));
  }

  Index preferred_area() const override { return 224; }

  void compute(const Work& work, float* sums) const override {
    const float* const sample = data_ + work.sample * c_.x.blocks * layout_.block_stride();
    const Rows rows = layout_.rows(c_, sample, work.rect);
    const Index group_size = c_.filters / c_.groups;
    for (Index block = work.blocks.begin; block < work.blocks.end;) {
      const Index group = block * kC0 / group_size, group_end = (group + 1) * group_size;
      const Index own_end = group_end == c_.filters ? c_.filter_blocks() : group_end / kC0;
      const Index count = std::min(own_end, work.blocks.end) - block;
      float* const target = sums + (block - work.blocks.begin) * rows.count * kC0;
      if (count > 0)
        gemm(rows, depths_[group], c_.weights, block, count, c_.bias, target);
      else
        compute_shared_block(rows, block, target);
      block += std::max<Index>(count, 1);
    }
  }

 private:
  // Fewer than kC0 channels are packed tight, which makes each kernel row one long run.
  void pad_input(const Rect& read, Context& context) {
    static thread_local Buffer buffer;
    layout_ = {read, std::min(c_.channels, kC0)};
    const Index planes = c_.x.batch * c_.x.blocks, row_size = read.columns.size() * layout_.lanes;
    float* const padded = buffer.reserve(planes * layout_.block_stride());
    const Index band = ceil_div(2048, read.columns.size()),
                bands = ceil_div(read.rows.size(), band);
    context.parallel_for(planes * bands, [&](Index task) {
      const Index plane = task / bands, row = task % bands * band, top = read.rows.begin + row;
      c_.x.copy_padded(plane / c_.x.blocks, plane % c_.x.blocks,
                       {{top, std::min(top + band, read.rows.end)}, read.columns}, layout_.lanes,
                       padded + plane * layout_.block_stride() + row * row_size);
    });
    data_ = padded;
  }

  // Several groups share this block. Each is computed apart and keeps its own lanes: a
  // block-diagonal filter would spread one group's Inf to the others as 0 * Inf.
  void compute_shared_block(const Rows& rows, Index block, float* target) const {
    static thread_local Buffer buffer;
    float* const sums = buffer.reserve(rows.count * kC0);
    const Index group_size = c_.filters / c_.groups, first = block * kC0;
    for (Index lane = 0; lane < kC0 && first + lane < c_.filters;) {
      const Index group = (first + lane) / group_size;
      gemm(rows, depths_[group], c_.weights, block, 1, c_.bias, sums);
      for (Index v = lane / kLanes * kLanes; v < kC0; v += kLanes) {
        Ints taken{};
        for (int i = 0; i < kLanes; ++i) taken[i] = v + i >= lane;
        for (Index i = v; i < rows.count * kC0; i += kC0)
          store(target + i, taken ? load(sums + i) : load(target + i));
      }
      lane = (group + 1) * group_size - first;
    }
  }

  const Convolution& c_;
  InputLayout layout_;
  const float* data_;
  std::vector<Depth> depths_;
};

class Depthwise final : public Algorithm {
 public:
  explicit Depthwise(const Convolution& c) : c_(c) {}

  Index preferred_area() const override { return 1024; }

  void compute(const Work& work, float* sums) const override {
    static thread_local Buffer input_buffer, filter_buffer;
    const Rect read = c_.window.reads(work.rect);
    float* const input = input_buffer.reserve(read.area() * kC0);
    float* const filter = filter_buffer.reserve(c_.window.taps() * kC0);
    const Index row_size = read.columns.size() * kC0, width = work.rect.columns.size();
    const Index step = c_.window.columns.stride * kC0;
    for (Index block = work.blocks.begin; block < work.blocks.end; ++block) {
      c_.x.copy_padded(work.sample, block, read, kC0, input);
      c_.weights.panel(block, 1, 0, c_.window.taps(), filter);
      const float* const bias = c_.bias + block * kC0;
      for (Index y = 0; y < work.rect.rows.size(); ++y, sums += width * kC0) {
        const float* const row = input + y * c_.window.rows.stride * row_size;
        Index x = 0;
        for (; x + 8 <= width; x += 8)
          pixels<8>(row + x * step, row_size, filter, bias, sums + x * kC0);
        for (; x + 3 <= width; x += 3)
          pixels<3>(row + x * step, row_size, filter, bias, sums + x * kC0);
        for (; x < width; ++x) pixels<1>(row + x * step, row_size, filter, bias, sums + x * kC0);
      }
    }
  }

 private:
  template <int Count>
  void pixels(const float* input, Index row_size, const float* filter, const float* bias,
              float* output) const {
    const WindowAxis &rows = c_.window.rows, &columns = c_.window.columns;
    const Index step = columns.stride * kC0;
    for (Index lane = 0; lane < kC0; lane += kLanes) {
      Vec sums[Count];
      GE_UNROLLED_FOR (int p = 0; p < Count; ++p) sums[p] = load(bias + lane);
      const float* weight = filter + lane;
      for (Index i = 0; i < rows.kernel; ++i) {
        const float* tap = input + i * rows.dilation * row_size + lane;
        for (Index j = 0; j < columns.kernel; ++j, weight += kC0, tap += columns.dilation * kC0)
          GE_UNROLLED_FOR (int p = 0; p < Count; ++p)
            sums[p] += load(tap + p * step) * load(weight);
      }
      GE_UNROLLED_FOR (int p = 0; p < Count; ++p) store(output + p * kC0 + lane, sums[p]);
    }
  }

  const Convolution& c_;
};

}  // namespace

std::unique_ptr<Algorithm> make_direct(const Convolution& convolution, Context& context) {
  return std::make_unique<Direct>(convolution, context);
}

std::unique_ptr<Algorithm> make_depthwise(const Convolution& convolution) {
  return std::make_unique<Depthwise>(convolution);
}

void compute_patch(const Convolution& c, const Work& work, float* sums) {
  static thread_local Buffer buffer;
  const InputLayout layout{c.window.reads(work.rect), kC0};
  float* const patch = buffer.reserve(c.x.blocks * layout.block_stride());
  for (Index block = 0; block < c.x.blocks; ++block)
    c.x.copy_padded(work.sample, block, layout.held, kC0, patch + block * layout.block_stride());
  gemm(layout.rows(c, patch, work.rect), layout.depth(c, 0), c.weights, work.blocks.begin,
       work.blocks.size(), c.bias, sums);
}

}  // namespace ge
