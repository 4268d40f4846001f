// Depthwise convolution: each lane of a block is a channel of its own.
#include "cube/convolution.h"

namespace ge {
namespace {

class Depthwise final : public Algorithm {
 public:
  explicit Depthwise(const Convolution& c) : c_(c) {}

  Index preferred_area() const override { return 1024; }
  Index task_blocks() const override {
    return std::clamp<Index>(1024 / c_.window.output().area(), 1, 8);
  }

  void compute(const Work& work, float* sums) const override {
    static thread_local Buffer input_buffer, filter_buffer;
    const Rect read = c_.window.reads(work.rect);
    float* const input = input_buffer.reserve(read.area() * kC0);
    float* const filter = filter_buffer.reserve(c_.window.taps() * kC0);
    const Index row_size = read.columns.size() * kC0, width = work.rect.columns.size();
    const Index step = c_.window.columns.stride * kC0, taps = c_.window.columns.kernel;
    const bool is_dense = step == kC0 && c_.window.columns.dilation == 1;
    const auto slide = !is_dense   ? nullptr
                       : taps == 3 ? &adjacent<3>
                       : taps == 5 ? &adjacent<5>
                       : taps == 7 ? &adjacent<7>
                                   : nullptr;
    for (Index block = work.blocks.begin; block < work.blocks.end; ++block) {
      c_.x.copy_padded(work.sample, block, read, kC0, input);
      c_.weights.panel(block, 1, 0, c_.window.taps(), filter);
      const float* const bias = c_.bias + block * kC0;
      for (Index y = 0; y < work.rect.rows.size(); ++y, sums += width * kC0) {
        const float* const row = input + y * c_.window.rows.stride * row_size;
        Index x = 0;
        for (; x + 8 <= width; x += 8) {
          work.upcoming->fetch<16>();
          if (slide)
            slide(row + x * step, c_.window.rows, row_size, filter, bias, sums + x * kC0);
          else
            pixels<8>(row + x * step, row_size, filter, bias, sums + x * kC0);
        }
        for (; x + 3 <= width; x += 3)
          pixels<3>(row + x * step, row_size, filter, bias, sums + x * kC0);
        for (; x < width; ++x) pixels<1>(row + x * step, row_size, filter, bias, sums + x * kC0);
      }
    }
  }

 private:
  // As pixels<8>, in the same order, where neighbours share their inputs: each is loaded once.
  template <int Taps>
  static void adjacent(const float* input, const WindowAxis& rows, Index row_size,
                       const float* filter, const float* bias, float* output) {
    for (Index lane = 0; lane < kC0; lane += kLanes) {
      Vec sums[8], weights[Taps];
      GE_UNROLLED_FOR (int p = 0; p < 8; ++p) sums[p] = load(bias + lane);
      for (Index i = 0; i < rows.kernel; ++i) {
        GE_UNROLLED_FOR (int j = 0; j < Taps; ++j)
          weights[j] = load(filter + (i * Taps + j) * kC0 + lane);
        GE_UNROLLED_FOR (int place = 0; place < 7 + Taps; ++place) {
          const Vec x = load(input + i * rows.dilation * row_size + place * kC0 + lane);
          GE_UNROLLED_FOR (int j = 0; j < Taps; ++j)
            if (place - j >= 0 && place - j < 8) sums[place - j] += x * weights[j];
        }
      }
      GE_UNROLLED_FOR (int p = 0; p < 8; ++p) store(output + p * kC0 + lane, sums[p]);
    }
  }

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

std::unique_ptr<Algorithm> make_depthwise(const Convolution& convolution) {
  return std::make_unique<Depthwise>(convolution);
}

}  // namespace ge
