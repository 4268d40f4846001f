// HostResizeNearest: NCHW or NC1HWC0 to the height and width in its second input.
#include "values.h"

namespace ge {
namespace {

class HostResizeNearest final : public Kernel {
 public:
  explicit HostResizeNearest(const Attributes& attributes)
      : align_corners_(attributes.integer("align_corners")),
        half_pixel_centers_(attributes.integer("half_pixel_centers")),
        in_float32_(attributes.integer("in_float32")),
        ties_to_even_(attributes.text("ties") == "even") {}

  void run(Context& context) const override {
    const Tensor input = context.input(0), size = context.input(1);
    Shape shape = input.shape;
    require(shape.size() == 4 || (shape.size() == 5 && shape[4] == kC0),
            "expected an NCHW or NC1HWC0 tensor");
    require_shape(size.shape, {2}, "the size");
    const Index height = shape[2], width = shape[3], lanes = shape.size() == 5 ? kC0 : 1;
    shape[2] = size.indices()[0], shape[3] = size.indices()[1];
    require(shape[2] >= 0 && shape[3] >= 0, "the size is negative");
    const Values x = values_of(input);
    const Target y = allocate_values(context, shape);
    if (product(shape.begin(), shape.end()) == 0) return;
    require(height > 0 && width > 0, "an empty image cannot be enlarged");
    const std::vector<Index> rows = sources(height, shape[2]), columns = sources(width, shape[3]);

    context.parallel_for(shape[0] * shape[1], [&](Index plane) {
      static thread_local Buffer buffer;
      (y + plane * shape[2] * shape[3] * lanes).with([&](auto* target) {
        // A row in the target's type.
        auto* const source = reinterpret_cast<decltype(target)>(buffer.reserve(width * lanes));
        for (Index row : rows) {
          copy_values(x + (plane * height + row) * width * lanes, width * lanes, source);
          if (lanes == 1)
            for (Index column : columns) *target++ = source[column];
          else
            for (Index column : columns) target = std::copy_n(source + column * kC0, kC0, target);
        }
      });
    });
  }

 private:
  std::vector<Index> sources(Index length, Index count) const {
    std::vector<Index> places(count);
    if (align_corners_) count = std::max<Index>(count - 1, 1), --length;
    const Index shift = align_corners_ ? count : half_pixel_centers_ ? length : 0;
    const float step = float(length) / float(count);
    for (Index i = 0; i < Index(places.size()); ++i) {
      if (!in_float32_) {  // in integers, no tie depends on rounding
        places[i] = (2 * i * length + shift) / (2 * count);
      } else if (align_corners_) {
        const float place = i * step;
        places[i] = std::min<Index>(ties_to_even_ ? std::rint(place) : std::round(place), length);
      } else {
        places[i] = std::min<Index>((i + (half_pixel_centers_ ? 0.5f : 0.0f)) * step, length - 1);
      }
    }
    return places;
  }

  bool align_corners_, half_pixel_centers_, in_float32_, ties_to_even_;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostResizeNearest)
