// HostTransData: NCHW to NC1HWC0 and back. The rank of the input says which.
// `channels` 0 stands for as many as the input has room for.
#include "window.h"

namespace ge {
namespace {

constexpr Index kStrip = 4096;  // pixels in a task

// target[column][row] = source[row][column]
template <class From, class To>
void transpose(const From* source, Index source_stride, Index rows, Index columns, To* target,
               Index target_stride) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const From* const from = source + row * source_stride + column;
      To* const to = target + column * target_stride + row;
      const Index height = std::min<Index>(kLanes, rows - row);
      const Index width = std::min<Index>(kLanes, columns - column);
      Vec square[kLanes];
      GE_UNROLLED_FOR (int i = 0; i < kLanes; ++i)
        square[i] = i < height ? load_some(from + i * source_stride, width) : Vec{};
      ge::transpose(square);
      GE_UNROLLED_FOR (int j = 0; j < kLanes; ++j)
        if (j < width) store_some(to + j * target_stride, height, square[j]);
    }
  }
}

class HostTransData final : public Kernel {
 public:
  explicit HostTransData(const Attributes& attributes) : stated_(attributes.integer("channels")) {
    require(stated_ >= 0, "the number of channels is negative");
  }

  void run(Context& context) const override {
    const Tensor input = context.input(0);
    const Shape& shape = input.shape;
    require(shape.size() == 4 || shape.size() == 5, "expected an NCHW or NC1HWC0 tensor");
    const bool packs = shape.size() == 4;
    const Index channels = stated_ ? stated_ : shape[1] * (packs ? 1 : kC0);
    const Index blocks = ceil_div(channels, kC0), pixels = shape[2] * shape[3];
    const Shape plain{shape[0], channels, shape[2], shape[3]};
    const Shape blocked{shape[0], blocks, shape[2], shape[3], kC0};
    require_shape(shape, packs ? plain : blocked, "the input");
    const Values source = values_of(input);
    const Target target = allocate_values(context, packs ? blocked : plain);

    const Index strips = ceil_div(pixels, kStrip);
    context.parallel_for(shape[0] * blocks * strips, [&](Index task) {
      const Index plane = task / strips, start = task % strips * kStrip;
      const Index channel = plane % blocks * kC0, lanes = std::min(kC0, channels - channel);
      const Index count = std::min(kStrip, pixels - start);
      const Index in_plain = (plane / blocks * channels + channel) * pixels + start;
      const Index in_blocked = (plane * pixels + start) * kC0;
      source.with([&](auto* x) {
        target.with([&](auto* y) {
          if (!packs) return transpose(x + in_blocked, kC0, count, lanes, y + in_plain, pixels);
          if (lanes < kC0) std::fill_n(y + in_blocked, count * kC0, 0);
          transpose(x + in_plain, pixels, lanes, count, y + in_blocked, kC0);
        });
      });
    });
  }

 private:
  Index stated_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostTransData)
