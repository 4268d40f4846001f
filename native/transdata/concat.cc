// HostConcat: joins NC1HWC0 tensors along their channels, which need not fill whole blocks.
#include "window.h"

namespace ge {
namespace {

constexpr Index kStrip = 256;  // pixels in a task

class HostConcat final : public Kernel {
 public:
  explicit HostConcat(const Attributes& attributes) {
    for (Index channels : attributes.integers("channels")) {
      require(channels > 0, "a part has no channels");
      spans_.push_back({total_, total_ + channels});
      total_ += channels;
    }
  }

  void run(Context& context) const override {
    require(context.input_count() == Index(spans_.size()), "each part needs its channels stated");
    const Image first(context.input(0));
    const auto shape = [&](Index channels) {
      return Shape{first.batch, ceil_div(channels, kC0), first.height, first.width, kC0};
    };
    std::vector<Image> parts;
    for (const Span& span : spans_) {
      const Tensor part = context.input(parts.size());
      require_shape(part.shape, shape(span.size()), "a part");
      parts.emplace_back(part);
    }
    const Target y = allocate_values(context, shape(total_));
    const Index blocks = ceil_div(total_, kC0), pixels = first.height * first.width;
    const Index strips = ceil_div(pixels, kStrip);

    context.parallel_for(first.batch * strips, [&](Index task) {
      const Index sample = task / strips, start = task % strips * kStrip * kC0;
      const Index size = std::min(kStrip * kC0, pixels * kC0 - start);
      const auto target = [&](Index channel) {
        return y + ((sample * blocks + channel / kC0) * pixels * kC0 + start + channel % kC0);
      };
      if (total_ % kC0)
        target(total_ / kC0 * kC0).with([&](auto* to) { std::fill_n(to, size, 0); });
      for (std::size_t i = 0; i < parts.size(); ++i) {
        for (Index own = 0, lanes = 0; own < spans_[i].size(); own += lanes) {
          const Index channel = spans_[i].begin + own;
          lanes = std::min({kC0 - own % kC0, kC0 - channel % kC0, spans_[i].size() - own});
          (parts[i].plane(sample, own / kC0) + (start + own % kC0)).with([&](auto* from) {
            target(channel).with([&](auto* to) { copy_lanes(from, lanes, size / kC0, to, kC0); });
          });
        }
      }
    });
  }

 private:
  std::vector<Span> spans_;
  Index total_ = 0;
};

}  // namespace
}  // namespace ge

GE_EXPORT_KERNEL(HostConcat)
